// NumPy's arithmetic on plain numbers, as in `np.sqrt(width)` or `np.prod(shape)`, is done once, while tracing.
// All else is left to the tracer, which has it done on every call.
#include "base/error.h"
#include "interpreter/models/natives.h"

namespace fulmen::interpreter {
namespace {

// Null unless both the arguments and the result are plain.
nb::object try_scalar(Interpreter& in, nb::handle callable, Arguments& a) {
  const auto is_plain = [&](nb::handle data) {
    if (in.tracer.number_type(data) == &PyFloat_Type) return false;  // Such as a loss, which is never the same twice.
    const Findings findings = in.inspect(data, Depth::kCompare);
    return !findings.tensor && !findings.python;
  };
  const bool is_method = has_type(callable, PyWrapperDescr_Type);
  if (is_method) in.ledger.pin(a[0]);
  const bool plain = std::all_of(a.positional.begin() + (is_method ? 1 : 0), a.positional.end(), is_plain);
  if (!plain || (a.keywords && !is_plain(a.keywords))) return {};
  for (nb::object& value : a.positional) value = in.tracer.pinned(value);
  in.pin_numbers(a);
  nb::object result = call_natively(callable, a);
  return is_value(result) ? result : nb::object();
}

nb::object compute_scalar(Interpreter& in, nb::handle callable, Arguments& a) {
  if (nb::object result = try_scalar(in, callable, a)) return result;
  throw Unsupported("the program computes with NumPy arrays");
}

}  // namespace

nb::object call_without_arrays(Interpreter& in, nb::handle callable, Arguments& a) {
  const bool is_method = has_type(callable, PyWrapperDescr_Type) || has_type(callable, PyMethodDescr_Type);
  if (is_method && a.size() > 0 && is_atom(a[0])) {
    const auto is_array = [&](nb::handle value) { return in.tracer.array_type(value) != nullptr; };
    return std::ranges::any_of(a.positional, is_array) ? nb::object() : in.call_native(callable, a);
  }
  const Native* native = find_native(callable);
  if (native == nullptr) native = find_native(_PyType_Lookup(Py_TYPE(callable.ptr()), "__call__"_id.ptr()));
  return native != nullptr && native->model == compute_scalar && a.size() > 0 ? try_scalar(in, callable, a)
                                                                              : nb::object();
}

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
