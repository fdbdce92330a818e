#include "torch/modes.h"

#include "torch/bridge.h"

namespace fulmen::torch {
namespace {

nb::handle or_none(nb::handle object) { return object.is_valid() ? object : nb::handle(Py_None); }

nb::handle autocast_dtype(const char* device) {
  nb::object dtype = bridge().autocast_dtype(device);
  return dtype.is_none() ? nb::handle() : nb::handle(dtype);  // Dtypes are never freed.
}

}  // namespace

Modes Modes::current() {
  Modes modes{bridge().is_grad_enabled(), bridge().is_inference_mode_enabled(), bridge().get_default_dtype()};
  if (bridge().is_any_autocast_enabled()) {
    modes.cpu_autocast = autocast_dtype("cpu");
    modes.cuda_autocast = autocast_dtype("cuda");
  }
  if (nb::object description = bridge().unusual_modes(); !description.is_none()) modes.unusual = description;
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

void set_grad_enabled(bool enabled) { bridge().set_grad_enabled(enabled); }

ModeScope::ModeScope(const Modes& current, const Modes& wanted) {
  if (current == wanted) return;
  if (current.with_grad(wanted.grad) != wanted) {
    others_.emplace(bridge().using_modes(wanted.inference, wanted.default_dtype, or_none(wanted.cpu_autocast),
                                         or_none(wanted.cuda_autocast)));
  }
  set_grad_enabled(wanted.grad);
  previous_grad_ = current.grad;
}

ModeScope::~ModeScope() {
  if (!previous_grad_) return;
  nb::error_scope pending;
  Py_XDECREF(PyObject_CallOneArg(bridge().set_grad_enabled.ptr(), *previous_grad_ ? Py_True : Py_False));
}

void restore(const Modes& modes) {
  set_grad_enabled(modes.grad);
  bridge().set_modes(modes.default_dtype, or_none(modes.cpu_autocast), or_none(modes.cuda_autocast));
}

}  // namespace fulmen::torch
