#pragma once

#include <functional>
#include <optional>
#include <string>

#include "interpreter/reentry.h"

namespace fulmen::interpreter {

// How the interpreter treats a callable.
enum class CallKind : uint8_t {
  kUnknown,      // The tracer has no opinion: interpret it, model it, or give up.
  kTraced,       // Goes to TensorTracer::call, once everything inside its arguments is guarded.
  kPure,         // Runs natively. Its result depends on its arguments alone.
  kPureOnSizes,  // The same, and it may be given symbolic numbers.
  kQuery,        // Runs natively and reads outside state: the prologue repeats the call and guards the result.
  kDeferred,     // Does not run while tracing and gives None. The epilogue makes the call.
  kArray,        // NumPy's. As kTraced, unless it computes with plain numbers alone.
  kWrapper,      // Adds nothing that matters here to its `__wrapped__`, which is called in its place.
};

struct TensorGuard {
  std::function<bool(nb::handle)> matches;
  std::string description;                          // For example `cpu f32[2, 3]`.
  std::function<std::string(nb::handle)> describe;  // The same of another tensor.
};

// Where the program found a tensor or a number that existed before the call.
struct Origin {
  std::string path;  // As it would spell it.
  bool is_argument = false;
  bool is_likely_to_vary = false;  // As a float that an earlier piece hands on, which may be a time.
};

// All that the interpreter knows about tensors. Tensors that existed before the call stay in place as
// themselves; the results of operations on them are proxies. Any method may throw Unsupported or nb::python_error.
class TensorTracer {
 public:
  virtual ~TensorTracer() = default;

  virtual void attach(Reentry /*reentry*/) {}  // Before anything else.

  virtual bool is_tensor(nb::handle object) const = 0;  // True for proxies too.
  virtual bool is_proxy(nb::handle object) const = 0;

  // Announces, once, a tensor that existed before the call and that the prologue loads into `slot`.
  // `name` is what the trace should call it: an argument's name, or `t_0_weight` for `model[0].weight`.
  virtual TensorGuard adopt(nb::handle tensor, Slot slot, const std::string& name, const Origin& origin) = 0;

  // The slot in which the epilogue finds the real tensor behind a proxy, or the value of a symbolic number.
  virtual Slot result_slot(nb::handle proxy) = 0;

  // For a tensor of a subclass, or a stand-in, that is in no slot: a tuple of a function and the arguments from which
  // that makes it, less its attributes. Null for any other.
  virtual nb::object recipe(nb::handle /*object*/) { return {}; }

  // A tensor that keeps this one's present value, for a call such as `print` that waits for the epilogue.
  virtual nb::object snapshot(nb::handle tensor) { return nb::borrow(tensor); }

  // What `type(tensor)` and `tensor.__class__` give in eager.
  virtual nb::handle visible_type(nb::handle tensor) const = 0;

  // Reads or writes an attribute that a C descriptor of the tensor type implements (`shape`, `T`, `requires_grad`).
  // No result means outside state, such as `grad`: the prologue loads it with getattr and guards it.
  virtual std::optional<nb::object> get_attribute(nb::handle tensor, nb::handle name) = 0;
  virtual void set_attribute(nb::handle tensor, nb::handle name, nb::handle value) = 0;

  // A symbolic number stands for an int or a float that may differ in later calls. C code can compute with it, compare
  // it and convert it. This gives `int` or `float` for one, and null for other objects.
  virtual PyTypeObject* number_type(nb::handle /*object*/) const { return nullptr; }

  // Asked once about each int and float that the program reads. If so, the prologue loads it into a slot for
  // `adopt_number`.
  virtual bool varies(nb::handle /*number*/, const Origin& /*origin*/) { return false; }
  virtual nb::object adopt_number(nb::handle number, Slot /*slot*/, const Origin& /*origin*/) {
    return nb::borrow(number);
  }

  // With the symbolic numbers in it, at any depth of tuples, lists, dicts and slices, pinned and made plain.
  virtual nb::object pinned(nb::handle object) { return nb::borrow(object); }

  // The same with this call's values, and no guard.
  virtual nb::object example(nb::handle object) { return nb::borrow(object); }

  // Calls a pure C function of numbers.
  virtual nb::object compute(nb::handle function, nb::handle arguments) { return function(*arguments); }

  // The class of an array from outside, or of the NumPy object that a stand-in represents. Null for any other object.
  // Its attributes go to `get_attribute`, and its methods to `call`.
  virtual PyTypeObject* array_type(nb::handle /*object*/) const { return nullptr; }

  // Asked first about every callable, Python functions and classes included. Methods come unbound.
  virtual CallKind classify(nb::handle callable) = 0;

  // `kwargs` is a dict or null. May call Capture::take_prologue and Capture::new_slot.
  virtual nb::object call(nb::handle callable, nb::handle args, nb::handle kwargs) = 0;
};

}  // namespace fulmen::interpreter
