#pragma once

#include "ir/op.h"
#include "torch/api.h"

namespace fulmen::torch {

// Throws Declined for a device or a dtype that traces cannot hold.
Args args_from(nb::handle args, nb::handle kwargs, const std::function<Value(nb::handle)>& value_of);

using TensorSource = std::function<nb::object(const Value&)>;
// Symbols take their values from `numbers`, or else stay symbolic.
nb::object to_python(const Arg& arg, const TensorSource& tensor, const Numbers* numbers = nullptr);
nb::tuple positional_to_python(const Args& args, const TensorSource& tensor);
nb::dict keywords_to_python(const Args& args, const TensorSource& tensor);

// Wraps a Python object that an op passes along.
Foreign foreign(nb::handle object);

// Kept with an opaque op, whose result types come from its meta kernel.
struct Prediction : Attachment {
  bool is_extrapolated = false;  // Its symbolic sizes were fitted to examples, so each run checks them.
};

// Picks an op's results out of what its function returned.
std::vector<nb::object> results_of(const Op& op, nb::handle returned);

}  // namespace fulmen::torch
