#include "torch/numbers/symbolic_node.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "ir/trace.h"
#include "torch/bridge.h"
#include "torch/numbers/scalars.h"

namespace fulmen::torch {
namespace {

// A statement about integers. PyTorch builds many that it never asks about, so none is decided until then.
struct Claim {
  enum Kind : uint8_t { kConstant, kLess, kEqual, kAll };
  Kind kind = kConstant;
  bool is_negated = false;  // A constant is true unless negated.
  Expr a, b;
  std::vector<Claim> parts;

  Claim operator!() const { return {kind, !is_negated, a, b, parts}; }

  // With `may_guard` there is always an answer.
  std::optional<bool> answer(bool may_guard) const {
    std::optional<bool> plain = true;
    Assumptions* assumptions = Assumptions::current();
    if (kind != kConstant && assumptions == nullptr)
      throw std::runtime_error("this size belongs to a tracing that is over");
    if (kind == kLess) plain = may_guard ? assumptions->decide_less(a, b) : assumptions->known_less(a, b);
    if (kind == kEqual) plain = may_guard ? assumptions->decide_equal(a, b) : assumptions->known_equal(a, b);
    if (kind == kAll) plain = answer_all(may_guard);
    return plain ? std::optional(*plain != is_negated) : std::nullopt;
  }

  bool holds_now() const {
    int64_t left = current_value(a);
    int64_t right = current_value(b);
    bool plain = kind == kLess ? left < right : left == right && std::ranges::all_of(parts, &Claim::holds_now);
    return plain != is_negated;
  }

  std::optional<bool> answer_all(bool may_guard) const {
    std::optional<bool> known = true;
    for (const Claim& part : parts) {
      std::optional<bool> found = part.answer(false);
      if (found == false) return false;
      if (!found) known.reset();
    }
    if (known || !may_guard) return known;
    auto fails = std::ranges::find_if_not(parts, &Claim::holds_now);
    if (fails != parts.end()) return fails->answer(true);
    return std::ranges::all_of(parts, [](const Claim& part) { return part.answer(true) == true; });
  }
};

struct Node {
  Arg number;  // None for a truth value.
  Claim claim;

  bool decide() const { return claim.answer(true) == true; }
};

Node from_bool(bool value) { return {{}, {.is_negated = !value}}; }
Node from_arg(const Arg& value) { return value.is<bool>() ? from_bool(value.as<bool>()) : Node{value, {}}; }

Node both(const Claim& a, const Claim& b) {
  if (a.answer(false) == false || b.answer(false) == true) return {{}, a};
  if (b.answer(false) == false || a.answer(false) == true) return {{}, b};
  return {{}, {.kind = Claim::kAll, .parts = {a, b}}};
}

Node negation(const Node& x) { return {{}, !x.claim}; }
Node either(const Node& a, const Node& b) { return negation(both(!a.claim, !b.claim)); }

Node relation(Claim::Kind kind, const Node& a, const Node& b) {
  if (a.number.is<Expr>() && b.number.is<Expr>()) return {{}, {kind, false, a.number.as<Expr>(), b.number.as<Expr>()}};
  if (a.number.is_none()) return from_bool(a.decide() == b.decide());
  return from_arg(operate(kind == Claim::kLess ? "lt" : "eq", {a.number, b.number}));
}

Node at_most(const Node& a, const Node& b) {
  return a.number.is_float() || b.number.is_float() ? from_arg(operate("le", {a.number, b.number}))
                                                    : negation(relation(Claim::kLess, b, a));
}

Node extreme(const Node& a, const Node& b, bool is_max) {
  for (const auto& [low, high] : {std::pair(&a, &b), std::pair(&b, &a)}) {
    if (at_most(*low, *high).claim.answer(false) == true) return is_max ? *high : *low;
  }
  // PyTorch's `max(size, 1)` must not tell empty tensors from others.
  if (b.number == Arg(1)) return from_arg(compute(is_max ? bridge().max : bridge().min, {a.number, b.number}));
  return at_most(a, b).decide() == is_max ? b : a;
}

// Older versions of PyTorch ask this way where sizes 0 and 1 may take the general path.
bool decide_for_large_sizes(const Node& x) {
  const Claim& claim = x.claim;
  if (std::optional<bool> known = claim.answer(false)) return *known;
  return claim.kind == Claim::kEqual && (claim.b == 0 || claim.b == 1) ? claim.is_negated : x.decide();
}

TensorType layout(const std::vector<Node>& sizes, const std::vector<Node>& strides) {
  TensorType type;
  for (const Node& size : sizes) type.sizes.push_back(simplified(size.number).as<Expr>());
  for (const Node& stride : strides) type.strides.push_back(simplified(stride.number).as<Expr>());
  return type;
}

void bind_layout_questions(nb::class_<Node>& node) {
  auto ask = [&](const char* name, const std::function<bool(const TensorType&)>& question) {
    node.def(name, [question](const Node&, const std::vector<Node>& sizes, const std::vector<Node>& strides) {
      return from_bool(question(layout(sizes, strides)));
    });
  };
  ask("is_contiguous", is_contiguous);
  ask("is_non_overlapping_and_dense", is_dense);
  for (const Dims& order : {Dims{0, 2, 3, 1}, Dims{0, 2, 3, 4, 1}}) {
    ask(cat("is_channels_last_contiguous_", order.size() - 2, "d").c_str(), [order](const TensorType& type) {
      return type.sizes.size() == order.size() &&
             same_layout(type, {type.dtype, type.device, type.sizes, dense_strides(type.sizes, order)});
    });
    ask(cat("is_channels_last_strides_", order.size() - 2, "d").c_str(),
        [order](const TensorType& type) { return memory_order(type) == order; });
  }
}

void bind_arithmetic(nb::class_<Node>& node) {
  // clang-format off
  constexpr auto kOperators = std::to_array<std::pair<const char*, const char*>>({
      {"add", "add"}, {"sub", "sub"}, {"mul", "mul"}, {"mod", "mod"},
      {"floordiv", "floordiv"}, {"int_floordiv", "floordiv"},
      {"truediv", "truediv"}, {"int_truediv", "truediv"}, {"float_truediv", "truediv"},
      {"pow", "pow"}, {"float_pow", "pow"}, {"pow_by_natural", "pow"}});
  // clang-format on
  for (const auto& [method, name] : kOperators) {
    node.def(method, [name = name](const Node& a, const Node& b) {
      return from_arg(operate(name, {a.number, b.number}));
    });
  }
  for (const auto& [method, function] :
       {std::pair("ceil", &Bridge::ceil), {"floor", &Bridge::floor}, {"sym_float", &Bridge::to_float}}) {
    node.def(method,
             [function = function](const Node& x) { return from_arg(compute(bridge().*function, {x.number})); });
  }
  node.def("neg",
           [](const Node& x) {
             return from_arg(operate("mul", {x.number, -1}));
           })
      .def("sym_min", [](const Node& a, const Node& b) { return extreme(a, b, false); })
      .def("sym_max", [](const Node& a, const Node& b) { return extreme(a, b, true); })
      .def("eq", [](const Node& a, const Node& b) { return relation(Claim::kEqual, a, b); })
      .def("ne", [](const Node& a, const Node& b) { return negation(relation(Claim::kEqual, a, b)); })
      .def("lt", [](const Node& a, const Node& b) { return relation(Claim::kLess, a, b); })
      .def("gt", [](const Node& a, const Node& b) { return relation(Claim::kLess, b, a); })
      .def("le", at_most)
      .def("ge", [](const Node& a, const Node& b) { return at_most(b, a); })
      .def("sym_not", negation)
      .def("sym_ite", [](const Node& test, const Node& a, const Node& b) { return test.decide() ? a : b; });
  for (const char* name : {"sym_and", "and_"})
    node.def(name, [](const Node& a, const Node& b) { return both(a.claim, b.claim); });
  for (const char* name : {"sym_or", "or_"}) node.def(name, either);
}

}  // namespace

nb::object to_symbolic(const Arg& number, nb::handle type) {
  Arg simple = simplified(number);
  if (!simple.is_symbolic()) return pin(simple);
  if (!type.is_valid()) type = simple.is_float() ? bridge().sym_float : bridge().sym_int;
  return type(Node{simple, {}});
}

std::optional<Arg> symbolic_from(nb::handle object) {
  auto is_instance = [&](nb::handle type) {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
  };
  if (std::none_of(bridge().symbolic_types.begin(), bridge().symbolic_types.end(), is_instance)) return std::nullopt;
  nb::object held = object.attr("node");
  if (!nb::isinstance<Node>(held)) return std::nullopt;
  const Node& node = nb::cast<const Node&>(held);
  return node.number.is_none() ? Arg(node.decide()) : simplified(node.number);
}

void bind_symbolic_node(nb::module_& module) {
  nb::class_<Node> node(module, "SymbolicNode");
  bind_arithmetic(node);
  bind_layout_questions(node);
  // Without hints, PyTorch takes the paths that suit any size, and asks few questions.
  for (const char* name : {"has_hint", "is_nested_int", "is_constant"})
    node.def(name, [](const Node&) { return false; });
  for (const char* name : {"str", "_graph_repr", "__repr__"}) {
    node.def(name, [](const Node& x) { return x.number.is_none() ? "a truth value" : print(x.number); });
  }
  for (const char* name : {"guard_int", "guard_float", "int_"}) {
    node.def(name, [](const Node& x, const nb::args&) { return pin(x.number); });
  }
  for (const char* name : {"guard_bool", "expect_true", "bool_"}) {
    node.def(name, [](const Node& x, const nb::args&) { return x.decide(); });
  }
  for (const char* name : {"guard_or_false", "statically_known_true"}) {
    node.def(name, [](const Node& x, const nb::args&) { return x.claim.answer(false).value_or(false); });
  }
  node.def("guard_or_true", [](const Node& x, const nb::args&) { return x.claim.answer(false).value_or(true); })
      .def("guard_size_oblivious", [](const Node& x, const nb::args&) { return decide_for_large_sizes(x); })
      .def("is_int", [](const Node& x) { return x.number.is<Expr>(); })
      .def("is_float", [](const Node& x) { return x.number.is_float(); })
      .def("is_bool", [](const Node& x) { return x.number.is_none(); })
      .def("is_symbolic", [](const Node&) { return true; })
      .def("estimate", [](const Node& x) { return x.number.as<Expr>().estimate(); })
      .def("nested_int", [](const Node&) { return nb::none(); })
      .def("clone", [](const Node& x) { return x; })
      .def("wrap_int", [](const Node&, int64_t value) { return from_arg(value); })
      .def("wrap_float", [](const Node&, double value) { return from_arg(value); })
      .def("wrap_bool", [](const Node&, bool value) { return from_bool(value); })
      .def("maybe_as_int", [](const Node& x) {
        Arg simple = simplified(x.number);
        return simple.is_symbolic() ? std::nullopt : std::optional(simple.integer());
      });
}

}  // namespace fulmen::torch
