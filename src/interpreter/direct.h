#pragma once

#include "interpreter/interpreter.h"

namespace fulmen::interpreter {

// Runs suspended frames for real: nothing is recorded, and CPython makes every call.
class DirectInterpreter final : public Interpreter {
 public:
  DirectInterpreter();

  // Gives the result of the outermost frame, or null if the frames are still under way. With `thrown`, the next
  // instruction raises that. If a generator's frame yields, this gives the value and leaves the frame in the stack.
  nb::object run(FrameStack& stack, Resumption resumption, nb::object thrown);

  // For a generator that an earlier piece has started.
  nb::object run(const std::function<nb::object(Interpreter&)>& body);

  nb::object call(nb::handle callable, Arguments arguments) override;
  nb::object bind(nb::handle attribute, nb::handle object, nb::handle type) override;
  nb::object find_attribute(nb::handle object, nb::handle name) override { return nb::getattr(object, name); }
  nb::object get_iterator(nb::handle iterable) override { return checked(PyObject_GetIter(iterable.ptr())); }
  nb::object send(nb::handle receiver, nb::handle value, nb::object* returned) override;
  Findings inspect(nb::handle /*object*/, Depth /*depth*/) override { return {}; }
  nb::object traceback_of(nb::handle exception) const override;

 private:
  void note_raised(nb::handle exception) override;
  nb::object call_from_frames(nb::handle callable, Arguments arguments);
};

// Runs a generator's frame as `DirectInterpreter::run` would, but in compiled pieces. It is set while a compiled call
// of this thread runs something for real.
using PieceRunner = std::function<nb::object(FrameStack&)>;
const PieceRunner*& piece_runner();

// A generator of this code must not be left to CPython before it starts, since it has pieces of its own.
void note_refusal_inside(const Code& code);
bool has_pieces(nb::handle generator);

}  // namespace fulmen::interpreter
