#pragma once

#include "torch/bridge.h"

namespace fulmen::torch {

// An exception of a user's transform or executor. It reaches the caller as it is, since eager would not repeat it.
struct UsersFault {
  nb::python_error error;
};

template <class Function>
auto as_users_code(const Function& function) {
  try {
    return function();
  } catch (nb::python_error& error) {
    throw UsersFault{std::move(error)};
  }
}

// Raises `fulmen.TransformError`.
[[noreturn]] inline void reject(const std::string& reason) {
  PyErr_SetString(bridge().transform_error.ptr(), reason.c_str());
  throw nb::python_error();
}

}  // namespace fulmen::torch
