#pragma once

#include <unordered_map>

#include "driver/tracer/subclasses/wrappers.h"

namespace fulmen::driver {

// Tensors of subclasses that override PyTorch's functions. Their `__torch_function__` is interpreted. Beneath it, a
// wrapper goes to `Wrappers`. Any other is a plain tensor there: the program holds a proxy that has been given its
// class or, if it existed before the call, the prologue takes a plain view of it.
class Subclasses {
 public:
  Subclasses(Tracer& tracer, Segmenter& segmenter)
      : wrappers(tracer, segmenter), tracer_(tracer), segmenter_(segmenter) {}

  // For a tensor from outside that is not plain. False if it cannot be traced.
  bool adopt(nb::handle tensor);

  bool contains(nb::handle object) const;

  // These give nothing unless an override applies. A null value reads the attribute.
  std::optional<nb::object> call_override(nb::handle function, nb::handle args, nb::handle kwargs);
  std::optional<nb::object> access_override(nb::handle tensor, nb::handle name, nb::handle value = {});

  // Beneath the overrides. This gives nothing if the call can be made on plain views and proxies.
  std::optional<nb::object> call(Policy policy, nb::handle function, nb::handle args, nb::handle kwargs);
  nb::object outside_attribute(nb::handle tensor, nb::handle name);

  nb::handle plain_view(nb::handle tensor);  // These two give their argument if there is none.
  nb::handle owner_of(nb::handle view) const;

  // The questions of `fulmen._capture.subclasses`, and PyTorch's own about overrides.
  nb::object answer(nb::handle question, nb::handle args, nb::handle kwargs);

  nb::object recipe(nb::handle tensor);  // As `TensorTracer` asks.

  Wrappers wrappers;

 private:
  bool are_enabled();
  bool overrides(nb::handle object);
  bool has_overrides(nb::handle objects);
  nb::object give_class(nb::handle tensor, nb::handle type);
  nb::object call_for_real(Policy policy, nb::handle function, nb::handle args, nb::handle kwargs);

  Tracer& tracer_;
  Segmenter& segmenter_;
  bool has_any_ = false;
  std::unordered_map<PyObject*, nb::object> views_;  // For each tensor from outside. Null until it is used.
  std::unordered_map<PyObject*, nb::handle> owners_;
};

}  // namespace fulmen::driver
