#pragma once

#include <unordered_map>

#include "driver/tracer/segmenter.h"

namespace fulmen::driver {

// NumPy's arrays from before the call. Nothing can guard their values, so most uses of those are real calls. Their
// metadata is guarded. The prologue reads single elements, and makes the tensors that share their memory.
class OutsideArrays {
 public:
  explicit OutsideArrays(Segmenter& segmenter) : segmenter_(segmenter) {}

  static bool is_array(nb::handle object);
  bool are_in_use() const { return !metadata_.empty(); }

  nb::object refer_to(nb::handle array);  // For the arguments of a real call.

  // These give null for whatever needs a real call.
  nb::object attribute(nb::handle array, nb::handle name);
  nb::object length(nb::handle array);
  nb::object element(nb::handle array, nb::handle index);  // A stand-in that has a number in place of a slot.
  nb::object as_tensor(nb::handle array);

 private:
  Segmenter& segmenter_;
  std::unordered_map<PyObject*, nb::object> metadata_;
};

}  // namespace fulmen::driver
