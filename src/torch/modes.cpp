#include "torch/modes.h"

namespace fulmen::torch {
namespace {

nb::handle or_none(nb::handle object) { return object.is_valid() ? object : nb::handle(Py_None); }

nb::handle autocast_dtype(const char* device) {
  static nb::handle get = api("autocast_dtype");
  nb::object dtype = get(device);
  return dtype.is_none() ? nb::handle() : nb::handle(dtype);  // Dtypes are never freed.
}

}  // namespace

Modes Modes::current() {
  static nb::handle grad = api("is_grad_enabled");
  static nb::handle inference = api("is_inference_mode_enabled");
  static nb::handle default_dtype = api("get_default_dtype");
  static nb::handle any_autocast = api("is_any_autocast_enabled");
  static nb::handle unusual = api("unusual_modes");
  Modes modes{is_true(grad()), is_true(inference()), default_dtype()};
  if (is_true(any_autocast())) {
    modes.cpu_autocast = autocast_dtype("cpu");
    modes.cuda_autocast = autocast_dtype("cuda");
  }
  if (nb::object description = unusual(); !description.is_none()) modes.unusual = description;
  return modes;
}

bool Modes::operator==(const Modes& other) const {
  return grad == other.grad && inference == other.inference && default_dtype.is(other.default_dtype) &&
         cpu_autocast.is(other.cpu_autocast) && cuda_autocast.is(other.cuda_autocast) && unusual.is(other.unusual);
}

std::optional<std::string> Modes::obstacle() const {
  if (!unusual.is_valid() || !PyUnicode_Check(unusual.ptr())) return std::nullopt;
  return text_of(unusual);
}

void set_grad_enabled(bool enabled) {
  static nb::handle set = api("set_grad_enabled");
  set(enabled);
}

ModeScope::ModeScope(const Modes& current, const Modes& wanted) {
  if (current == wanted) return;
  if (current.with_grad(wanted.grad) != wanted) {
    static nb::handle using_modes = api("using_modes");
    others_.emplace(using_modes(wanted.inference, wanted.default_dtype, or_none(wanted.cpu_autocast),
                                or_none(wanted.cuda_autocast)));
  }
  set_grad_enabled(wanted.grad);
  previous_grad_ = current.grad;
}

ModeScope::~ModeScope() {
  if (!previous_grad_) return;
  static nb::handle set = api("set_grad_enabled");
  nb::error_scope pending;
  Py_XDECREF(PyObject_CallOneArg(set.ptr(), *previous_grad_ ? Py_True : Py_False));
}

void restore(const Modes& modes) {
  set_grad_enabled(modes.grad);
  api("set_modes")(modes.default_dtype, or_none(modes.cpu_autocast), or_none(modes.cuda_autocast));
}

}  // namespace fulmen::torch
