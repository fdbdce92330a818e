#pragma once

#include <stdexcept>

#include "base/text.h"

namespace fulmen {

// A bug in Fulmen. It always reaches the user.
struct InternalError : std::logic_error {
  using std::logic_error::logic_error;
};

// The program is valid but cannot be compiled. The driver runs it eagerly or raises CaptureError.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn]] void internal_error(const char* file, int line, const std::string& message);

}  // namespace fulmen

#define FULMEN_FAIL(...) ::fulmen::internal_error(__FILE__, __LINE__, ::fulmen::cat(__VA_ARGS__))
#define FULMEN_CHECK(condition, ...) ((condition) ? void() : FULMEN_FAIL(__VA_ARGS__))
