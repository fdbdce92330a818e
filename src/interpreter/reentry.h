#pragma once

#include "torch/python.h"

namespace fulmen::interpreter {

class Interpreter;

// How a tracer gets back into the interpreter, where PyTorch would call the program's code or read its objects.
// Whatever these read is guarded.
class Reentry {
 public:
  Reentry() = default;
  explicit Reentry(Interpreter& interpreter) : interpreter_(&interpreter) {}

  nb::object call(nb::handle callable, nb::handle args) const;
  nb::object attribute(nb::handle object, const char* name) const;
  nb::object item(nb::handle dict, nb::handle key) const;

  // A call that the prologue repeats. Its result counts as an object from outside.
  nb::object query(nb::handle callable, nb::handle args) const;

  bool existed_before(nb::handle object) const;
  Slot slot_of(nb::handle object) const;  // One that did not becomes a constant of the prologue.

 private:
  Interpreter* interpreter_ = nullptr;
};

}  // namespace fulmen::interpreter
