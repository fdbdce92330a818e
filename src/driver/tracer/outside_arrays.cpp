#include "driver/tracer/outside_arrays.h"

#include "base/error.h"
#include "torch/bridge.h"
#include "torch/numbers/program_numbers.h"

namespace fulmen::driver {

using torch::bridge;

bool OutsideArrays::is_array(nb::handle object) {
  return Py_TYPE(object.ptr())->tp_name == std::string_view("numpy.ndarray");
}

nb::object OutsideArrays::refer_to(nb::handle array) {
  if (torch::is_true(attribute(array, nb::str("has objects"))))
    throw Unsupported("it uses a NumPy array of Python objects");
  return segmenter_.refer_to(array);
}

nb::object OutsideArrays::attribute(nb::handle array, nb::handle name) {
  if (!metadata_.contains(array.ptr())) {
    segmenter_.reentry.slot_of(array);
    metadata_[array.ptr()] = segmenter_.reentry.query(bridge().arrays.attr("metadata_of"), nb::make_tuple(array));
  }
  nb::handle metadata = metadata_[array.ptr()];
  return PyDict_Contains(metadata.ptr(), name.ptr()) == 1 ? segmenter_.reentry.item(metadata, name) : nb::object();
}

nb::object OutsideArrays::length(nb::handle array) {
  nb::object shape = attribute(array, nb::str("shape"));
  return nb::len(shape) > 0 ? shape[0] : nb::object();
}

nb::object OutsideArrays::element(nb::handle array, nb::handle index) {
  // The prologue comes before the segment, which may be writing to the same memory.
  if (!segmenter_.stage().written().empty()) return {};
  nb::object dtype = attribute(array, nb::str("dtype"));
  nb::object rank = torch::with_pinned_numbers(attribute(array, nb::str("ndim")));
  if (!torch::is_true(bridge().arrays.attr("selects_number")(dtype, rank, index))) return {};
  nb::object copy = segmenter_.reentry.query(bridge().arrays.attr("copy_element"), nb::make_tuple(array, index));
  nb::object value = copy.attr("item")();
  if (!segmenter_.stage().ask([&] { return torch::can_be_symbolic(value); })) return {};
  std::string subject = cat("(an element of an array at ", segmenter_.capture().user_line(), ")");
  return bridge().array_stand_in(dtype.attr("type"), nb::none(),
                                 segmenter_.symbolizer().number(value, segmenter_.reentry.slot_of(copy), subject));
}

// PyTorch warns of an array that is read-only, but only if it is to share its memory.
nb::object OutsideArrays::as_tensor(nb::handle array) {
  if (!torch::is_true(attribute(array, nb::str("is writable")))) return {};
  return segmenter_.reentry.query(bridge().torch.attr("from_numpy"), nb::make_tuple(array));
}

}  // namespace fulmen::driver
