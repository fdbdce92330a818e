// NumPy's arithmetic on plain numbers, as in `np.sqrt(width)` or `np.prod(shape)`. Arrays are not modelled.
#include "base/error.h"
#include "interpreter/natives.h"

namespace fulmen::interpreter {
namespace {

nb::object compute_scalar(Interpreter& in, nb::handle callable, Arguments& a) {
  const auto is_plain = [&](nb::handle data) {
    const Findings findings = in.inspect(data, Depth::kCompare);
    return !findings.tensor && !findings.python;
  };
  in.pin_numbers(a);
  for (nb::object& value : a.positional) {
    if (PyList_CheckExact(value.ptr()) && is_plain(value)) value = in.tracer.pinned(value);
  }
  const bool is_method = has_type(callable, PyWrapperDescr_Type);
  if (is_method) in.ledger.pin(a[0]);
  const bool plain = std::all_of(a.positional.begin() + (is_method ? 1 : 0), a.positional.end(), is_plain);
  if (plain && (!a.keywords || is_plain(a.keywords))) {
    nb::object result = call_natively(callable, a);
    if (is_value(result)) return result;
  }
  throw Unsupported("the program computes with NumPy arrays");
}

}  // namespace

void declare_numpy_models() {
  static bool declared = false;
  if (declared || !dict_find(PyImport_GetModuleDict(), "numpy"_id)) return;
  declared = true;
  const Native scalar{{}, compute_scalar, 1, kAnyCount};
  declare("numpy", "ufunc", "__call__", scalar);
  declare("numpy", "",
          "bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 dtype "
          "prod sum mean min max amin amax argmin argmax round clip isscalar all any",
          scalar);
}

}  // namespace fulmen::interpreter
