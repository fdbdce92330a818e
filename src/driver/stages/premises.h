#pragma once

#include <optional>

#include "torch/python.h"

namespace fulmen::driver {

// What PyTorch's C++ code looked at while it decided how to run a stage's ops, where the interpreter cannot see it:
// a back-end setting, or a tensor's alignment.
class Premises {
 public:
  // `question` is called with no argument, or with the object in `slot`.
  void add(nb::handle question, std::optional<Slot> slot, const SourceLine& line);

  // Takes the present answers for the expected ones.
  void settle(const Slots& slots);

  bool hold(const Slots& slots, GuardFailure* failure) const;

 private:
  struct Premise {
    nb::object question;
    std::optional<Slot> slot;
    SourceLine line;
    nb::object expected;

    nb::object ask(const Slots& slots) const { return slot ? question(slots[*slot]) : question(); }
  };

  std::vector<Premise> premises_;
};

}  // namespace fulmen::driver
