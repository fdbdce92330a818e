#include "driver/tracer/subclasses/handlers.h"

#include <algorithm>
#include <typeinfo>

#include "base/error.h"
#include "interpreter/objects.h"
#include "torch/bridge.h"

namespace fulmen::driver {
namespace {

using interpreter::as_type;

// One of each class, from left to right, except that a class comes before its bases.
std::vector<nb::object> in_order(const std::vector<nb::object>& tensors) {
  std::vector<nb::object> ordered;
  for (const nb::object& tensor : tensors) {
    nb::handle type = class_of_tensor(tensor);
    if (std::ranges::any_of(ordered, [&](nb::handle other) { return class_of_tensor(other).is(type); })) continue;
    auto is_base = [&](nb::handle other) { return PyType_IsSubtype(as_type(type), as_type(class_of_tensor(other))); };
    ordered.insert(std::ranges::find_if(ordered, is_base), tensor);
  }
  return ordered;
}

}  // namespace

bool has_given_class(nb::handle object) {
  static nb::handle classed = nb::getattr(torch::bridge().subclasses, "ClassedProxy").release();
  return object.type().is(classed);
}

nb::handle class_of_tensor(nb::handle tensor) {
  return has_given_class(tensor) ? nb::handle(nb::getattr(tensor, "given_class")) : tensor.type();
}

void refuse_use(const char* use, nb::handle tensor) {
  throw Unsupported(cat(use, " a tensor of the subclass ", as_type(class_of_tensor(tensor))->tp_name));
}

bool requires_grad_for_real(Segmenter& segmenter, nb::handle tensor) {
  return segmenter.stage().ask(
      [&] { return torch::is_true(torch::bridge().subclasses.attr("plain_attribute")(tensor, "requires_grad")); });
}

nb::object call_handlers(const interpreter::Reentry& reentry, const char* name, const std::vector<nb::object>& tensors,
                         nb::handle function, nb::handle args, nb::handle kwargs) {
  std::vector<nb::object> ordered = in_order(tensors);
  nb::list types;
  for (const nb::object& tensor : ordered) types.append(class_of_tensor(tensor));
  nb::object arguments = kwargs.is_valid() ? nb::make_tuple(function, nb::tuple(types), args, kwargs)
                                           : nb::make_tuple(function, nb::tuple(types), args);
  for (const nb::object& tensor : ordered) {
    try {
      nb::object result = reentry.call(reentry.attribute(tensor, name), arguments);
      if (!result.is(Py_NotImplemented)) return result;
    } catch (const Unsupported& error) {
      // The line that the user is shown has only the operation on it.
      if (typeid(error) != typeid(Unsupported) || std::string_view(error.what()).ends_with(")")) throw;
      throw Unsupported(cat(error.what(), " (in the `", name, "` of the tensor subclass ",
                            as_type(class_of_tensor(tensor))->tp_name, ")"));
    }
  }
  interpreter::raise_error(PyExc_TypeError, cat("Multiple dispatch failed for '", torch::bridge().name_of(function),
                                                "'; all ", name, " handlers returned NotImplemented"));
}

}  // namespace fulmen::driver
