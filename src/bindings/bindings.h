#pragma once

#include "torch/python.h"

namespace fulmen {

void bind_constants(nb::module_& module);
void bind_driver(nb::module_& module);
void bind_inspection(nb::module_& module);
void bind_interpreter(nb::module_& module);
void bind_system(nb::module_& module);
void bind_cuda_graphs(nb::module_& module);
void bind_traces(nb::module_& module);

// Sets Python's error.
void raise_os_error(const std::exception& fault);

}  // namespace fulmen
