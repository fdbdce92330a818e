#include "torch/numbers/program_numbers.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "torch/bridge.h"
#include "torch/numbers/scalars.h"
#include "torch/numbers/symbolic_node.h"

namespace fulmen::torch {
namespace {

constexpr std::array kArithmetic = {"add", "sub",    "mul",    "truediv", "floordiv", "mod",
                                    "pow", "lshift", "rshift", "and_",    "or_",      "xor"};
constexpr std::array kComparisons = {"eq", "ne", "lt", "le", "gt", "ge"};

std::optional<Arg> number_from(nb::handle object) {
  if (PyBool_Check(object.ptr())) return Arg(static_cast<int>(object.is(Py_True)));
  if (PyFloat_CheckExact(object.ptr())) return Arg(PyFloat_AS_DOUBLE(object.ptr()));
  if (int64_t integer = 0; PyLong_CheckExact(object.ptr()) && nb::try_cast(object, integer)) return Arg(integer);
  return symbolic_from(object);
}

nb::object pinned(nb::handle object) {
  std::optional<Arg> number = symbolic_from(object);
  return number ? pin(*number) : nb::borrow(object);
}

nb::object finish(const Arg& result, const nb::object& other_result) {
  if (other_result.is_valid()) return other_result;
  if (result.is<Expr>() && result.is_symbolic()) Assumptions::current()->rule_out_overflow(result.as<Expr>());
  return to_program(result);
}

nb::object binary(const char* name, nb::handle left, nb::handle right) {
  std::optional<Arg> a = number_from(left);
  std::optional<Arg> b = number_from(right);
  nb::object other_result;
  if (a && b) return finish(operate(name, {*a, *b}, &other_result), other_result);
  if (PyNumber_Check((a ? right : left).ptr()) == 0) return nb::borrow(Py_NotImplemented);
  return bridge().operators.attr(name)(pinned(left), pinned(right));
}

nb::dict methods() {
  nb::dict all;
  auto define = [&](const std::string& name, auto function) {
    all[name.c_str()] = checked(PyInstanceMethod_New(nb::cpp_function(function).ptr()));
  };
  for (const char* name : kComparisons) {
    define(cat("__", name, "__"),
           [name](nb::handle self, const nb::args& other) { return binary(name, self, other[0]); });
  }
  for (const char* name : kArithmetic) {
    std::string_view stem = std::string_view(name).substr(0, std::string_view(name).find('_'));
    define(cat("__", stem, "__"), [name](nb::handle self, const nb::args& rest) {
      return rest.size() == 1 ? binary(name, self, rest[0]) : bridge().pow(pinned(self), *with_pinned_numbers(rest));
    });
    define(cat("__r", stem, "__"),
           [name](nb::handle self, const nb::args& other) { return binary(name, other[0], self); });
  }
  define("__divmod__",
         [](nb::handle a, nb::handle b) { return nb::make_tuple(binary("floordiv", a, b), binary("mod", a, b)); });
  define("__rdivmod__",
         [](nb::handle b, nb::handle a) { return nb::make_tuple(binary("floordiv", a, b), binary("mod", a, b)); });
  define("__neg__", [](nb::handle self) { return binary("mul", self, nb::int_(-1)); });
  define("__bool__", [](nb::handle self) { return binary("ne", self, nb::int_(0)); });
  for (const char* name : {"__index__", "__int__", "__float__", "__hash__", "__repr__", "__str__", "__format__",
                           "__abs__", "__pos__", "__invert__", "__round__", "__trunc__", "__floor__", "__ceil__"}) {
    define(name, [name](nb::handle self, const nb::args& rest) { return pinned(self).attr(name)(*rest); });
  }
  return all;
}

struct Types {
  nb::handle integer, real;
};

const Types& types() {
  static const Types kTypes = [] {
    auto make = [](const char* name, nb::handle base, const char* without) {
      nb::dict members = methods();
      if (without != nullptr) nb::del(members[without]);
      return nb::handle(reinterpret_cast<PyObject*>(&PyType_Type))(name, nb::make_tuple(base), members).release();
    };
    return Types{make("int", bridge().sym_int, nullptr), make("float", bridge().sym_float, "__index__")};
  }();
  return kTypes;
}

}  // namespace

PyTypeObject* program_number_type(nb::handle object) {
  if (object.type().is(types().integer)) return &PyLong_Type;
  return object.type().is(types().real) ? &PyFloat_Type : nullptr;
}

nb::object to_program(const Arg& number) {
  return to_symbolic(number, number.is_float() ? types().real : types().integer);
}

nb::object with_program_numbers(nb::handle tree) {
  return map_leaves(tree, [](nb::handle leaf) {
    std::optional<Arg> number = symbolic_from(leaf);
    return number ? to_program(*number) : nb::borrow(leaf);
  });
}

nb::object with_pinned_numbers(nb::handle tree) { return map_leaves(tree, pinned); }

nb::object with_current_numbers(nb::handle tree) {
  return map_leaves(tree, [](nb::handle leaf) {
    std::optional<Arg> number = symbolic_from(leaf);
    return number ? python_number(*number, Assumptions::current()->numbers()) : nb::borrow(leaf);
  });
}

nb::object call_on_numbers(nb::handle function, nb::handle arguments) {
  std::vector<Arg> operands;
  for (nb::handle argument : arguments) {
    std::optional<Arg> number = PyBool_Check(argument.ptr()) ? Arg(argument.is(Py_True)) : number_from(argument);
    if (!number) return function(*with_pinned_numbers(arguments));
    operands.push_back(*number);
  }
  if (!PyCFunction_Check(function.ptr()) && program_number_type(arguments[0]) != nullptr) {
    std::string name = text_of(function.attr("__name__"));
    auto is_any_of = [&](std::initializer_list<std::string_view> names) { return std::ranges::count(names, name) > 0; };
    bool is_integer = !operands[0].is_float();
    bool changes_nothing =
        is_integer ? is_any_of({"__index__", "__int__", "__pos__", "__round__", "__trunc__", "__floor__", "__ceil__"})
                   : is_any_of({"__float__", "__pos__"});
    if (changes_nothing && operands.size() == 1) return arguments[0];
    if (is_any_of({"__neg__", "__bool__"}) || (operands.size() == 2 && is_any_of({"__divmod__", "__rdivmod__"}))) {
      return nb::object(arguments[0]).type().attr(name.c_str())(*arguments);
    }
  }
  nb::object other_result;
  return finish(compute(function, operands, &other_result), other_result);
}

}  // namespace fulmen::torch
