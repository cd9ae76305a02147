#pragma once

#include <sstream>
#include <stdexcept>

namespace emulator {

// Stops the launch. The stand-in ACL reports the message as its error.
template <typename... Parts>
[[noreturn]] void Fault(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

}  // namespace emulator
