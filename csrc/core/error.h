// The core's one exception. Each host turns its kind into its own error type or status code.
#pragma once

#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

namespace dro {

enum class Fault { input, engine, device, memory, diverged };

struct Error : std::runtime_error {
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault(fault) {}
  Fault fault;
};

template <class... Parts>
[[noreturn]] void fail(Fault fault, const Parts&... parts) {
  std::ostringstream message;
  message.imbue(std::locale::classic());
  (message << ... << parts);
  throw Error(fault, message.str());
}

inline void check_range(const char* name, long long value, long long low, long long high) {
  if (value < low || value > high) {
    fail(Fault::input, name, " must be from ", low, " to ", high, ", not ", value);
  }
}

}  // namespace dro
