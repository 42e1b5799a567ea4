#include "formats/json.h"

#include <charconv>
#include <cmath>

#include "core/error.h"

namespace dro {

class JsonReader {
 public:
  explicit JsonReader(std::string_view text) : rest(text) {}

  Json value(const std::string& key, int depth) {
    if (depth > 32) malformed();
    Json json;
    json.key_ = key;
    if (take("{")) {
      json.type_ = Json::Type::object;
      sequence("}", [&] {
        require("\"");
        const std::string name = string();
        require(":");
        json.children_.push_back(value(name, depth + 1));
      });
    } else if (take("[")) {
      json.type_ = Json::Type::array;
      sequence("]", [&] { json.children_.push_back(value(key, depth + 1)); });
    } else if (take("\"")) {
      json.type_ = Json::Type::string;
      json.string_ = string();
    } else if (const bool yes = take("true"); yes || take("false")) {
      json.type_ = Json::Type::boolean;
      json.number_ = yes;
    } else if (!take("null")) {
      json.type_ = Json::Type::number;
      const auto [end, error] =
          std::from_chars(rest.data(), rest.data() + rest.size(), json.number_);
      if (error != std::errc() || !std::isfinite(json.number_)) malformed();
      rest.remove_prefix(end - rest.data());
    }
    return json;
  }

  std::string_view rest;

 private:
  [[noreturn]] static void malformed() { fail(Fault::engine, "its metadata is not valid JSON"); }

  bool take(std::string_view token) {
    rest.remove_prefix(std::min(rest.find_first_not_of(" \t\r\n"), rest.size()));
    if (rest.substr(0, token.size()) != token) return false;
    rest.remove_prefix(token.size());
    return true;
  }

  void require(std::string_view token) {
    if (!take(token)) malformed();
  }

  template <class ReadOne>
  void sequence(std::string_view close, ReadOne read_one) {
    if (take(close)) return;
    do read_one();
    while (take(","));
    require(close);
  }

  char next() {
    if (rest.empty()) malformed();
    const char c = rest.front();
    rest.remove_prefix(1);
    return c;
  }

  uint32_t utf16_unit() {
    const char digits[] = {next(), next(), next(), next()};
    uint32_t unit = 0;
    if (std::from_chars(digits, digits + 4, unit, 16).ptr != digits + 4) malformed();
    return unit;
  }

  void append_code_point(std::string& text) {
    uint32_t code = utf16_unit();
    if (code >> 10 == 0xD800 >> 10) {
      require("\\u");
      code = 0x10000 + ((code & 0x3FF) << 10) + (utf16_unit() & 0x3FF);
    }
    const int trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    constexpr uint8_t kLead[] = {0, 0xC0, 0xE0, 0xF0};
    text += char(kLead[trailing] | code >> 6 * trailing);
    for (int i = trailing - 1; i >= 0; --i) text += char(0x80 | (code >> 6 * i & 0x3F));
  }

  std::string string() {
    constexpr std::string_view kEscapes = "\"\\/bfnrt", kMeanings = "\"\\/\b\f\n\r\t";
    std::string text;
    for (char c; (c = next()) != '"';) {
      if (c != '\\') {
        text += c;
      } else if ((c = next()) == 'u') {
        append_code_point(text);
      } else {
        if (kEscapes.find(c) == kEscapes.npos) malformed();
        text += kMeanings[kEscapes.find(c)];
      }
    }
    return text;
  }
};

Json Json::read_front(std::string_view& text) {
  JsonReader reader(text);
  Json json = reader.value("metadata", 0);
  text.remove_suffix(reader.rest.size());
  return json;
}

void Json::expect(Type type, const char* description) const {
  if (type_ != type) fail(Fault::engine, "its '", key_, "' is not ", description);
}

bool Json::boolean() const {
  expect(Type::boolean, "true or false");
  return number_ != 0;
}

double Json::number() const {
  expect(Type::number, "a number");
  return number_;
}

int64_t Json::integer(int64_t low, int64_t high) const {
  if (number() != std::floor(number_) || number_ < double(low) || number_ > double(high)) {
    fail(Fault::engine, "its '", key_, "' is not a whole number from ", low, " to ", high);
  }
  return int64_t(number_);
}

const std::string& Json::string() const {
  expect(Type::string, "text");
  return string_;
}

const std::vector<Json>& Json::elements() const {
  expect(Type::array, "a list");
  return children_;
}

const std::vector<Json>& Json::members() const {
  expect(Type::object, "an object");
  return children_;
}

const Json* Json::find(std::string_view key) const {
  for (const Json& member : members()) {
    if (member.key_ == key) return &member;
  }
  return nullptr;
}

const Json& Json::operator[](std::string_view key) const {
  const Json* member = find(key);
  if (!member) fail(Fault::engine, "its '", key_, "' has no '", key, "'");
  return *member;
}

}  // namespace dro
