#include "torch/modes.h"

#include "torch/bridge.h"

namespace fulmen::torch {
namespace {

nb::handle or_none(nb::handle object) { return object.is_valid() ? object : nb::handle(Py_None); }

nb::handle autocast_dtype(const char* device) {
  nb::object dtype = bridge().autocast_dtype(device);
  return dtype.is_none() ? nb::handle() : nb::handle(dtype);  // Dtypes are never freed.
}

// A module's global, given as the names of both. Null if the module is not loaded.
nb::handle variable_at(nb::handle path) {
  static nb::handle modules = nb::borrow(PyImport_GetModuleDict()).release();
  PyObject* module = PyDict_GetItem(modules.ptr(), PyTuple_GET_ITEM(path.ptr(), 0));
  if (module == nullptr || !PyModule_Check(module)) return {};
  return PyDict_GetItem(PyModule_GetDict(module), PyTuple_GET_ITEM(path.ptr(), 1));
}

bool is_eager_forced() {
  nb::handle held = variable_at(bridge().stance);
  if (!held.is_valid()) return false;
  nb::object stance = nb::getattr(held, PyTuple_GET_ITEM(bridge().stance.ptr(), 2));
  return PyUnicode_CompareWithASCIIString(stance.ptr(), "force_eager") == 0;
}

// What `Modes::unusual` holds. It is never freed.
nb::handle unusual_modes() {
  auto text = [](const char* why) { return PyUnicode_InternFromString(why); };
  const Bridge& python = bridge();
  if (is_eager_forced()) return text("");
  if (python.dispatch_mode_count() > 0) return python.describe_dispatch_modes();
  nb::handle level = variable_at(python.forward_ad_level);
  if (python.are_functorch_transforms_active() || (level.is_valid() && nb::cast<int>(level) >= 0))
    return text("a torch.func transform or forward-mode differentiation is active");
  if (python.is_jit_tracing()) return text("torch.jit.trace is active");
  bool has_gpu = variable_at(python.is_cuda_initialized).is(nb::handle(Py_True)) && !python.is_in_bad_fork();
  int gpu = has_gpu ? python.current_cuda_device() : 0;
  return gpu == 0 && python.function_mode_count() == 0 ? nb::handle() : nb::handle(python.describe_devices(gpu));
}

}  // namespace

Modes Modes::current() {
  Modes modes{bridge().is_grad_enabled(), bridge().is_inference_mode_enabled(), bridge().get_default_dtype()};
  if (bridge().is_any_autocast_enabled()) {
    modes.cpu_autocast = autocast_dtype("cpu");
    modes.cuda_autocast = autocast_dtype("cuda");
  }
  modes.unusual = unusual_modes();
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
