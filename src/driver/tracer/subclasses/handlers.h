#pragma once

#include <vector>

#include "driver/tracer/segmenter.h"

namespace fulmen::driver {

// The class that the program sees. A proxy may have been given one.
nb::handle class_of_tensor(nb::handle tensor);
bool has_given_class(nb::handle object);

// Says "<use> a tensor of the subclass ...".
[[noreturn]] void refuse_use(const char* use, nb::handle tensor);

// Of a real tensor after a real call, with no override asked.
bool requires_grad_for_real(Segmenter& segmenter, nb::handle tensor);

// Interprets the method `name`, `__torch_function__` or `__torch_dispatch__`, of the tensors' classes in PyTorch's
// order, until one of them answers. It is given no keywords if `kwargs` is null.
nb::object call_handlers(const interpreter::Reentry& reentry, const char* name, const std::vector<nb::object>& tensors,
                         nb::handle function, nb::handle args, nb::handle kwargs);

}  // namespace fulmen::driver
