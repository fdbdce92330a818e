#pragma once

#include <optional>

#include "torch/api.h"

namespace fulmen::torch {

// The settings of the calling thread that change what tensor operations do.
struct Modes {
  bool grad = true;
  bool inference = false;
  nb::handle default_dtype;
  nb::handle cpu_autocast, cuda_autocast;  // A dtype, or null when off.
  nb::handle unusual;                      // An interned description of other active modes, or null.

  static Modes current();

  Modes with_grad(bool enabled) const {
    return {enabled, inference, default_dtype, cpu_autocast, cuda_autocast, unusual};
  }

  // What compiled code runs under: autocast is part of its trace already.
  Modes without_autocast() const { return {grad, inference, default_dtype, {}, {}, unusual}; }

  bool has_autocast() const { return cpu_autocast.is_valid() || cuda_autocast.is_valid(); }
  bool operator==(const Modes& other) const;

  // Why calls under these modes cannot be compiled, if so.
  std::optional<std::string> obstacle() const;
};

void set_grad_enabled(bool enabled);

// Puts `wanted` in force until its end, given that `current` is.
class ModeScope {
 public:
  ModeScope(const Modes& current, const Modes& wanted);
  ModeScope(const ModeScope&) = delete;
  ModeScope& operator=(const ModeScope&) = delete;
  ~ModeScope();

 private:
  std::optional<Entered> others_;
  std::optional<bool> previous_grad_;
};

// Puts back all but inference mode, which only a scope can change.
void restore(const Modes& modes);

}  // namespace fulmen::torch
