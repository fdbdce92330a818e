#include "interpreter/direct.h"

#include <frameobject.h>

#include <array>

#include "interpreter/models/natives.h"

namespace fulmen::interpreter {
namespace {

// That a real call finds above itself. Warnings and log records rarely look further.
constexpr size_t kRelayedFrames = 3;

class NoTensors final : public TensorTracer {
 public:
  bool is_tensor(nb::handle /*object*/) const override { return false; }
  bool is_proxy(nb::handle /*object*/) const override { return false; }
  TensorGuard adopt(nb::handle /*tensor*/, Slot /*slot*/, const std::string& /*name*/,
                    const Origin& /*origin*/) override {
    return {};
  }
  Slot result_slot(nb::handle /*proxy*/) override { return kNoSlot; }
  nb::handle visible_type(nb::handle tensor) const override { return tensor.type(); }
  std::optional<nb::object> get_attribute(nb::handle /*tensor*/, nb::handle /*name*/) override { return {}; }
  void set_attribute(nb::handle /*tensor*/, nb::handle /*name*/, nb::handle /*value*/) override {}
  CallKind classify(nb::handle /*callable*/) override { return CallKind::kUnknown; }
  nb::object call(nb::handle /*callable*/, nb::handle /*args*/, nb::handle /*kwargs*/) override { return {}; }
};

NoTensors no_tensors;

// Without arguments, these ask about the frame that calls them.
bool asks_about_frame(nb::handle callable) {
  static const std::array kBuiltins{find_object("builtins", "super"), find_object("builtins", "locals"),
                                    find_object("builtins", "vars"), find_object("builtins", "dir"),
                                    find_object("builtins", "globals")};
  return std::ranges::any_of(kBuiltins, [&](nb::handle builtin) { return builtin.is(callable); });
}

// A loop has just given a tuple, which it takes apart. A guard would fix the numbers in it, such as `enumerate`'s.
bool is_unpacking_item(const Frame& frame) {
  const std::vector<Instruction>& instructions = frame.code->instructions;
  return frame.next > 0 && instructions[frame.next - 1].opcode == Opcode::kForIterator &&
         instructions[frame.next].opcode == Opcode::kUnpack && PyTuple_CheckExact(frame.stack.back().ptr());
}

// An exception has just entered a handler, or is about to leave one.
bool is_unwinding(const Frame& frame) {
  const Opcode next = frame.code->instructions[frame.next].opcode;
  return next == Opcode::kPushException || next == Opcode::kReraise;
}

}  // namespace

const PieceRunner*& piece_runner() {
  thread_local const PieceRunner* runner = nullptr;
  return runner;
}

DirectInterpreter::DirectInterpreter() : Interpreter(no_tensors, {}) { ledger.record_nothing(); }

nb::object DirectInterpreter::run(const std::function<nb::object(Interpreter&)>& body) {
  const Handling callers{nb::steal(PyErr_GetHandledException())};
  struct Restore {
    nb::handle exception;
    ~Restore() { PyErr_SetHandledException(exception ? exception.ptr() : Py_None); }
  } const restore{callers.exception};
  root_handling_.outer = &callers;
  return body(*this);
}

nb::object DirectInterpreter::run(FrameStack& stack, Resumption resumption, nb::object thrown) {
  return run([&](Interpreter& /*self*/) -> nb::object {
    std::vector<Frame>& frames = stack.frames;
    stack.bind_code();
    set_handled_exception(std::move(stack.handled));
    if (thrown) ++frames.back().next;
    bool must_step = resumption != Resumption::kNothing;
    while (must_step || thrown || !root_handling_.exception.is_none() || is_unwinding(frames.back()) ||
           is_unpacking_item(frames.back())) {
      must_step = resumption == Resumption::kAllTheRest;
      frame_ = frames.back().caller;
      nb::object result;
      try {
        result = evaluate_one(frames.back(), std::exchange(thrown, {}));
        if (!result) continue;
        if (frames.back().has_yielded) {
          stack.handled = root_handling_.exception;
          return result;
        }
        result = result_of(frames.back(), std::move(result));
      } catch (const nb::python_error& error) {
        if (frames.size() == 1) throw;
        thrown = nb::borrow(error.value());
      }
      frames.pop_back();
      if (frames.empty()) return result;
      if (!thrown) frames.back().stack.push_back(std::move(result));
    }
    stack.handled = nb::none();
    return {};
  });
}

nb::object DirectInterpreter::call(nb::handle callable, Arguments arguments) {
  static const nb::handle evaluate = find_object("builtins", "eval");
  static const nb::handle execute = find_object("builtins", "exec");
  static const nb::handle locals = find_object("builtins", "locals");
  static const nb::handle run_class_body = find_object("fulmen._lookasides.intrinsics", "run_class_body");
  if (callable.is(run_class_body) || (arguments.size() == 0 && asks_about_frame(callable)))
    return call_native(callable, std::move(arguments));
  if ((callable.is(evaluate) || callable.is(execute)) && arguments.size() == 1 && !arguments.has_keywords())
    arguments = arguments_of(arguments[0], frame_->globals, call_native(locals, {}));
  return call_from_frames(callable, std::move(arguments));
}

nb::object DirectInterpreter::call_from_frames(nb::handle callable, Arguments arguments) {
  nb::object outermost = nb::borrow(callable);
  size_t relays = 0;
  for (const Frame* frame = frame_; frame != nullptr && relays < kRelayedFrames; frame = frame->caller, ++relays)
    arguments.positional.insert(arguments.positional.begin(), std::exchange(outermost, relay_for(*frame)));
  try {
    return call_natively(outermost, arguments);
  } catch (const nb::python_error& error) {
    // Each frame joins the traceback once the exception has reached it.
    nb::object traceback = traceback_of(error.value());
    for (; relays > 0 && !traceback.is_none(); --relays) traceback = nb::getattr(traceback, "tb_next");
    checked_status(PyException_SetTraceback(error.value().ptr(), traceback.ptr()));
    throw;
  }
}

void DirectInterpreter::note_raised(nb::handle exception) {
  if (frame_->next == 0 || frame_->code->instructions[frame_->next - 1].opcode == Opcode::kReraise) return;
  auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(relay_for(*frame_).ptr()));
  const nb::object frame =
      checked(reinterpret_cast<PyObject*>(PyFrame_New(PyThreadState_Get(), code, frame_->globals.ptr(), nullptr)));
  const nb::object traceback = as_handle(&PyTraceBack_Type)(traceback_of(exception), frame, -1, frame_->line());
  checked_status(PyException_SetTraceback(exception.ptr(), traceback.ptr()));
}

nb::object DirectInterpreter::traceback_of(nb::handle exception) const {
  return nb::getattr(exception, "__traceback__"_id, nb::none());
}

nb::object DirectInterpreter::bind(nb::handle attribute, nb::handle object, nb::handle type) {
  const descrgetfunc get = Py_TYPE(attribute.ptr())->tp_descr_get;
  return get == nullptr ? nb::borrow(attribute) : checked(get(attribute.ptr(), object.ptr(), type.ptr()));
}

nb::object DirectInterpreter::send(nb::handle receiver, nb::handle value, nb::object* returned) {
  PyObject* result = nullptr;
  const PySendResult status = PyIter_Send(receiver.ptr(), value.ptr(), &result);
  if (status != PYGEN_RETURN) return checked(result);
  *returned = nb::steal(result);
  return {};
}

}  // namespace fulmen::interpreter
