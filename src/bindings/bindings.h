#pragma once

#include "torch/python.h"

namespace fulmen {

void bind_driver(nb::module_& module);
void bind_inspection(nb::module_& module);
void bind_interpreter(nb::module_& module);
void bind_traces(nb::module_& module);

}  // namespace fulmen
