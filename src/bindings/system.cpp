// The compilers of kernels, and their cache.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/interruption.h"
#include "bindings/bindings.h"
#include "runtime/kernel.h"
#include "runtime/kernels/cpu_compiler.h"
#include "runtime/kernels/disk_cache.h"
#include "runtime/kernels/nvrtc.h"
#include "runtime/kernels/system_fault.h"
#include "runtime/options.h"

namespace fulmen {
namespace {

// A path, or a message with one in it, may have any bytes.
nb::str decoded(const std::string& text) {
  return nb::borrow<nb::str>(checked(PyUnicode_DecodeFSDefault(text.c_str())));
}

template <class Result>
Result read_setting(Result (*read)()) {
  try {
    return read();
  } catch (const std::invalid_argument& error) {
    PyErr_SetObject(PyExc_ValueError, decoded(error.what()).ptr());
    throw nb::python_error();
  }
}

// Only the main thread handles signals, so another that compiles must let it run.
void handle_signals() {
  if (PyGILState_Check() == 0) return;
  PyEval_RestoreThread(PyEval_SaveThread());
  if (PyErr_CheckSignals() < 0) throw nb::python_error();
}

void bind_compilers(nb::module_& module) {
  module.def("check_settings", [] { read_setting(check_settings); });
  module.def("set_library_folders", &set_library_folders);
  module.def("cpu_compiler_available", &cpu_compiler_available);
  module.def("cuda_compiler_available", &cuda_compiler_available);
  module.def("cpu_compiler_problem", [] { return decoded(kernels::cpu_compiler_problem()); });
  module.def("cuda_compiler_problem", [] { return decoded(cuda_compiler_problem()); });
  module.def("cpu_compiler", [] {
    nb::list words;
    for (const std::string& word : kernels::cpu_compiler()) words.append(decoded(word));
    return words;
  });
  module.def("nvrtc_version_and_path", [] {
    auto [version, path] = kernels::nvrtc_version_and_path();
    return nb::make_tuple(version, decoded(path));
  });
}

void bind_cache(nb::module_& module) {
  module.def("cache_folder", [] {
    kernels::CacheFolder folder = kernels::cache_folder();
    return nb::make_tuple(decoded(folder.path), folder.problem, folder.is_unsafe);
  });
  module.def("cache_limit", [] { return read_setting(kernels::cache_limit); });
  module.def("trim_cache", [](int64_t bytes) {
    kernels::CacheUsage left = kernels::trim_cache(bytes);
    return nb::make_tuple(left.entries, left.bytes);
  });
}

}  // namespace

void raise_os_error(const std::exception& fault) { PyErr_SetObject(PyExc_OSError, decoded(fault.what()).ptr()); }

void bind_system(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const kernels::SystemFault& fault) {
      raise_os_error(fault);
    }
  });
  set_interruption_handler(handle_signals);
  bind_compilers(module);
  bind_cache(module);
}

}  // namespace fulmen
