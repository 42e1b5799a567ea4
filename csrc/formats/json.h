// A JSON reader for engine metadata. Anything malformed or of the wrong type is an engine fault.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace dro {

class Json {
 public:
  // Reads the value at the front of `text`, and shortens `text` to just that value.
  static Json read_front(std::string_view& text);

  bool is_string() const { return type_ == Type::string; }
  bool boolean() const;
  double number() const;
  int64_t integer(int64_t low, int64_t high) const;
  const std::string& string() const;
  const std::vector<Json>& elements() const;
  const std::vector<Json>& members() const;

  // The key under which this value, or the array around it, was found.
  const std::string& key() const { return key_; }
  const Json* find(std::string_view key) const;
  const Json& operator[](std::string_view key) const;

 private:
  friend class JsonReader;
  enum class Type { null, boolean, number, string, array, object };
  void expect(Type type, const char* description) const;

  Type type_ = Type::null;
  double number_ = 0;
  std::string key_, string_;
  std::vector<Json> children_;
};

}  // namespace dro
