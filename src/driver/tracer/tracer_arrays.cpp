// Calls that are given what NumPy has made.
#include <algorithm>

#include "driver/tracer/tracer.h"
#include "interpreter/objects.h"
#include "torch/arrays.h"
#include "torch/bridge.h"

namespace fulmen::driver {

using torch::bridge;

namespace {

// Of a scalar that the prologue has read. Null for any other object.
nb::object number_in(nb::handle object) {
  nb::object number = torch::is_array_stand_in(object) ? object.attr("number") : nb::none();
  return number.is_none() ? nb::object() : number;
}

}  // namespace

nb::object Tracer::recipe(nb::handle object) {
  if (is_tensor(object)) return subclasses_.recipe(object);
  nb::object number = number_in(object);
  return number.is_valid() ? nb::make_tuple(object.attr("kind"), number) : nb::object();
}

// What a real call takes for an array or a stand-in.
nb::object Tracer::real_array(nb::handle array) {
  if (OutsideArrays::is_array(array)) return arrays_.refer_to(array);
  if (array.attr("slot").is_none())
    array.attr("slot") =
        call_on_proxies(Policy::kEager, array.attr("kind"), nb::make_tuple(number_in(array)), {}).attr("slot");
  return nb::borrow(array);
}

PyTypeObject* Tracer::array_type(nb::handle object) const {
  if (OutsideArrays::is_array(object)) return Py_TYPE(object.ptr());
  return torch::is_array_stand_in(object) ? reinterpret_cast<PyTypeObject*>(object.attr("kind").ptr()) : nullptr;
}

nb::object Tracer::array_attribute(nb::handle array, nb::handle name) {
  nb::object known = OutsideArrays::is_array(array) ? arrays_.attribute(array, name) : nb::object();
  return known.is_valid() ? known : call_with_policy(Policy::kEager, bridge().getattr, nb::make_tuple(array, name), {});
}

// Null unless the call needs none of NumPy's code.
nb::object Tracer::call_on_outside_array(nb::handle callable, nb::handle args, nb::handle kwargs) {
  if (nb::object number = nb::len(args) == 1 ? number_in(args[0]) : nb::object(); number.is_valid()) {
    nb::object convert = bridge().arrays.attr("conversion_of")(callable, args[0].attr("kind"));
    return convert.is_none() ? nb::object() : segmenter_.reentry.call(convert, nb::make_tuple(number));
  }
  if (nb::len(args) == 0 || !OutsideArrays::is_array(args[0])) return {};
  if (nb::len(args) == 2 && callable.is(args[0].type().attr("__getitem__"))) return arrays_.element(args[0], args[1]);
  if (nb::len(args) != 1) return {};
  if (callable.is(args[0].type().attr("__len__"))) return arrays_.length(args[0]);
  nb::object form = bridge().arrays.attr("tensor_form")(callable, kwargs.is_valid() ? nb::borrow(kwargs) : nb::dict());
  nb::object tensor = form.is_none() ? nb::object() : arrays_.as_tensor(args[0]);
  return tensor.is_valid() ? call_with_policy(Policy::kRecord, form, nb::make_tuple(tensor), kwargs) : nb::object();
}

// PyTorch takes NumPy's scalars as it does Python's numbers, which can be symbolic.
nb::object Tracer::with_python_numbers(nb::handle callable, nb::handle args) {
  auto is_number = [&](nb::handle arg) {
    return torch::is_array_stand_in(arg) &&
           torch::is_true(bridge().arrays.attr("is_taken_as_number")(arg.attr("kind"), callable));
  };
  if (std::ranges::none_of(interpreter::elements(args), is_number)) return nb::borrow(args);
  nb::list plain;
  for (nb::handle arg : args)
    plain.append(is_number(arg) ? call(arg.attr("kind").attr("item"), nb::make_tuple(arg), {}) : nb::borrow(arg));
  return nb::tuple(plain);
}

// Those of a real call that is given arrays.
EagerCall::Effects Tracer::effects_on_arrays(Policy policy, nb::handle callable, nb::handle args,
                                             nb::handle kwargs) const {
  if (policy != Policy::kArray)
    return {.mutates = torch::is_true(bridge().subclasses.attr("may_write")(callable, kwargs)),
            .is_random = nb::borrow<nb::dict>(kwargs).contains("generator")};
  if (torch::is_true(bridge().arrays.attr("only_reads")(callable, args, kwargs))) return {};
  return {.mutates = true, .is_random = true, .writes_arrays = arrays_.are_in_use()};
}

}  // namespace fulmen::driver
