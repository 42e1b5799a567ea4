// As much of protobuf's wire format as it takes to find an ONNX file's metadata and cut its graph.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"

namespace dro {

[[noreturn]] inline void damaged() {
  fail(Fault::engine, "it is truncated or damaged; copy or export it again");
}

inline std::string_view take(std::string_view& bytes, uint64_t count) {
  if (count > bytes.size()) damaged();
  const std::string_view front = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return front;
}

inline uint64_t take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const uint8_t byte = take(bytes, 1)[0];
    value |= uint64_t(byte & 0x7F) << shift;
    if (byte < 0x80) return value;
  }
  damaged();
}

struct Field {
  uint64_t number = 0, integer = 0;
  std::string_view content;  // of a string or a message
  std::string_view whole;    // as it is stored, with its tag
};

// Of a message that holds only integers, strings and messages.
inline std::vector<Field> fields(std::string_view message) {
  std::vector<Field> found;
  while (!message.empty()) {
    const std::string_view rest = message;
    const uint64_t tag = take_varint(message), value = take_varint(message);
    if (tag % 8 != 0 && tag % 8 != 2) damaged();
    const std::string_view content = take(message, tag % 8 == 2 ? value : 0);
    found.push_back({tag / 8, value, content, rest.substr(0, rest.size() - message.size())});
  }
  return found;
}

// The last field with this number, or an empty one.
inline Field field(std::string_view message, uint64_t number) {
  Field last;
  for (const Field& next : fields(message)) {
    if (next.number == number) last = next;
  }
  return last;
}

inline void append_field(std::string& message, uint64_t number, std::string_view content) {
  for (uint64_t value : {8 * number + 2, uint64_t(content.size())}) {
    for (; value >= 0x80; value >>= 7) message += char(value | 0x80);
    message += char(value);
  }
  message += content;
}

}  // namespace dro
