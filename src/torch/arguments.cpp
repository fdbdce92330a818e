#include "torch/arguments.h"

#include <unordered_map>

#include "base/error.h"
#include "ir/subtrace.h"
#include "torch/bridge.h"
#include "torch/numbers/number_guards.h"
#include "torch/numbers/symbolic_node.h"
#include "torch/tensor.h"

namespace fulmen::torch {
namespace {

template <class T>
T or_declined(std::optional<T> value) {
  if (!value) throw Declined();
  return *value;
}

Arg arg_from(nb::handle object, const std::function<Value(nb::handle)>& value_of) {
  PyObject* raw = object.ptr();
  if (object.is_none()) return {};
  if (is_tensor(object)) return value_of(object);
  if (PyBool_Check(raw)) return raw == Py_True;
  if (int64_t integer = 0; PyLong_Check(raw) && nb::try_cast(object, integer)) return integer;
  if (PyFloat_Check(raw)) return PyFloat_AS_DOUBLE(raw);
  if (PyUnicode_Check(raw)) return text_of(object);
  if (object.type().is(bridge().dtype_class)) return or_declined(dtype_from(object));
  if (object.type().is(bridge().device_class)) return or_declined(device_from(object));
  if (std::optional<Arg> number = symbolic_from(object)) return *number;
  if (!PyList_Check(raw) && !PyTuple_Check(raw)) return foreign(object);
  Arg::List items;
  for (nb::handle item : object) items.push_back(arg_from(item, value_of));
  return items;
}

struct ToPython {
  const TensorSource& tensor;
  const Numbers* numbers;

  nb::object number(const Arg& value) const {
    return numbers != nullptr ? python_number(value, *numbers) : to_symbolic(value);
  }

  nb::object operator()(std::monostate /*none*/) const { return nb::none(); }
  nb::object operator()(bool value) const { return nb::bool_(value); }
  nb::object operator()(const Expr& value) const { return number(value); }
  nb::object operator()(double value) const { return nb::float_(value); }
  nb::object operator()(const SymbolicFloat& value) const { return number(value); }
  nb::object operator()(const std::string& value) const { return nb::str(value.data(), value.size()); }
  nb::object operator()(DType value) const { return nb::borrow(to_python(value)); }
  nb::object operator()(Device value) const { return to_python(value); }
  nb::object operator()(const Value& value) const { return tensor(value); }
  nb::object operator()(const Foreign& value) const { return nb::borrow(static_cast<PyObject*>(value.object.get())); }
  nb::object operator()(const Subtrace& value) const {
    nb::object list = (*this)(value.captures);
    list.attr("insert")(0, bridge().scalar_function(value.function->source.c_str()));
    return list;
  }
  nb::object operator()(const Arg::List& items) const {
    nb::list list;
    for (const Arg& item : items) list.append(to_python(item, tensor, numbers));
    return list;
  }
};

}  // namespace

Foreign foreign(nb::handle object) {
  auto release = [](void* raw) {
    if (Py_IsInitialized() == 0) return;
    nb::gil_scoped_acquire gil;
    Py_DECREF(static_cast<PyObject*>(raw));
  };
  return {bridge().spell(object), std::shared_ptr<void>(object.inc_ref().ptr(), release)};
}

Args args_from(nb::handle args, nb::handle kwargs, const std::function<Value(nb::handle)>& value_of) {
  Args result;
  for (nb::handle item : args) result.positional.push_back(arg_from(item, value_of));
  for (auto [name, item] : nb::borrow<nb::dict>(kwargs)) {
    result.keywords.emplace_back(text_of(name), arg_from(item, value_of));
  }
  return result;
}

nb::object to_python(const Arg& arg, const TensorSource& tensor, const Numbers* numbers) {
  return std::visit(ToPython{tensor, numbers}, arg.variant());
}

nb::tuple positional_to_python(const Args& args, const TensorSource& tensor) {
  return nb::tuple(to_python(args.positional, tensor));
}

nb::dict keywords_to_python(const Args& args, const TensorSource& tensor) {
  nb::dict keywords;
  for (const auto& [name, arg] : args.keywords) keywords[name.c_str()] = to_python(arg, tensor);
  return keywords;
}

std::vector<nb::object> results_of(const Op& op, nb::handle returned) {
  if (op.results.empty()) return {};
  std::vector<nb::object> flat = is_tensor(returned) ? std::vector{nb::borrow(returned)} : leaves(returned);
  std::vector<nb::object> results;
  for (size_t i = 0; i < op.results.size(); ++i) {
    size_t position = op.result_positions.empty() ? i : op.result_positions[i];
    FULMEN_CHECK(position < flat.size(), op.info->name, " returned too few results");
    results.push_back(flat[position]);
  }
  return results;
}

}  // namespace fulmen::torch
