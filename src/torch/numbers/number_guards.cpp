#include "torch/numbers/number_guards.h"

#include <algorithm>
#include <bit>

#include "ir/trace.h"
#include "torch/bridge.h"
#include "torch/tensor.h"

namespace fulmen::torch {
namespace {

const Expr& expr_of(const Arg& number) {
  return number.is<SymbolicFloat>() ? number.as<SymbolicFloat>().bits : number.as<Expr>();
}

bool store(const Expr& symbol, int64_t value, Numbers& numbers) {
  size_t index = symbol_index(symbol);
  if (index >= numbers.size()) numbers.resize(index + 1);
  numbers[index] = value;
  Range range = symbol.range();
  return (value >= range.low || range.low == -kUnbounded) && (value <= range.high || range.high == kUnbounded);
}

bool store(const Arg& symbol, nb::handle number, Numbers& numbers) {
  std::optional<int64_t> value = symbol_value(number);
  return value && PyFloat_CheckExact(number.ptr()) == symbol.is_float() && store(expr_of(symbol), *value, numbers);
}

// Null if it raises.
nb::object compute(const NumberGuards::Compute& step, const Numbers& numbers) {
  nb::list operands;
  for (const Arg& operand : step.operands) {
    if (operand.is<Expr>() && !try_evaluate(operand.as<Expr>(), numbers)) return {};
    operands.append(python_number(operand, numbers));
  }
  PyObject* result = PyObject_CallObject(step.function.ptr(), nb::tuple(operands).ptr());
  if (result == nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
  if (result == nullptr) PyErr_Clear();
  return nb::steal(result);
}

struct Runner {
  const Slots& slots;
  Numbers& numbers;

  bool operator()(const NumberGuards::ReadNumber& read) const {
    const nb::object& found = slots[read.slot];
    bool is_number = PyFloat_CheckExact(found.ptr()) || PyLong_CheckExact(found.ptr());
    return store(read.symbol, !is_number && nb::hasattr(found, "item") ? found.attr("item")() : found, numbers);
  }

  bool operator()(const Condition& condition) const { return condition.check(numbers); }

  bool operator()(const NumberGuards::Compute& step) const {
    nb::object result = compute(step, numbers);
    if (!result.is_valid()) return false;
    return step.result.is<bool>() ? result.is(nb::bool_(step.result.as<bool>())) : store(step.result, result, numbers);
  }

  bool operator()(const NumberGuards::ReadTensor& read) const {
    std::optional<Layout> layout = layout_of(slots[read.slot]);
    if (!layout || layout->sizes.size() != read.type.sizes.size()) return false;
    auto binds = [&](const Expr& expr, int64_t found) {
      return symbol_index(expr) < read.first_new || store(expr, found, numbers);
    };
    auto matches = [&](const Expr& expr, int64_t found) { return try_evaluate(expr, numbers) == found; };
    if (!std::ranges::equal(read.type.sizes, layout->sizes, binds)) return false;
    for (size_t dim = 0; dim < layout->sizes.size(); ++dim) {
      const Expr& stride = read.type.strides[dim];
      auto is_same = [&](const Expr& size) { return symbol_index(size) == symbol_index(stride); };
      if (std::ranges::none_of(read.type.sizes, is_same) && !binds(stride, layout->strides[dim])) return false;
    }
    if (!std::ranges::equal(read.type.sizes, layout->sizes, matches)) return false;
    bool is_empty = std::ranges::count(layout->sizes, 0) > 0;
    for (size_t dim = 0; dim < layout->sizes.size(); ++dim) {
      bool matters = read.is_exact || (!is_empty && layout->sizes[dim] != 1);
      if (!matches(read.type.strides[dim], layout->strides[dim]) && matters) return false;
    }
    return true;
  }
};

std::string layout_text(const TensorType& type) {
  return cat("sizes [", join(type.sizes), "] and strides [", join(type.strides), "]");
}

std::string call_text(const NumberGuards::Compute& step) {
  return cat(bridge().name_of(step.function), "(",
             join(step.operands, ", ", [](const Arg& operand) { return fulmen::print(operand); }), ")");
}

}  // namespace

nb::object python_number(const Arg& number, const Numbers& numbers) {
  if (number.is<bool>()) return nb::bool_(number.as<bool>());
  if (number.is<double>()) return nb::float_(number.as<double>());
  int64_t value = evaluate(expr_of(number), numbers);
  return number.is_float() ? nb::object(nb::float_(std::bit_cast<double>(value))) : nb::object(nb::int_(value));
}

std::optional<int64_t> symbol_value(nb::handle number) {
  if (PyFloat_CheckExact(number.ptr())) return std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(number.ptr()));
  if (!PyLong_CheckExact(number.ptr())) return std::nullopt;
  int overflow = 0;
  int64_t value = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
  return overflow == 0 && value > -kUnbounded && value < kUnbounded ? std::optional(value) : std::nullopt;
}

void NumberGuards::add(Action action, SourceLine line, std::string subject) {
  steps_.push_back({std::move(action), std::move(line), std::move(subject)});
}

void NumberGuards::add(const std::vector<Condition>& conditions) {
  for (const Condition& condition : conditions) add(condition, condition.line);
}

bool NumberGuards::run(const Slots& slots, Numbers& numbers, GuardFailure* failure) const {
  for (const Step& step : steps_) {
    if (std::visit(Runner{slots, numbers}, step.action)) continue;
    if (failure != nullptr) *failure = {failure_text(step, slots, numbers), step.line};
    return false;
  }
  return true;
}

NumberGuards::Failure NumberGuards::first_failure(const Slots& slots, Numbers& numbers) const {
  auto passes = [&](const Step& step) { return std::visit(Runner{slots, numbers}, step.action); };
  auto failed = std::ranges::find_if_not(steps_, passes);
  if (failed == steps_.end()) return Failure::kNone;
  if (const auto* condition = std::get_if<Condition>(&failed->action)) {
    const Expr& expr = condition->expr;
    bool is_small = expr.constant_part() == 0 || expr.constant_part() == -1;  // Sizes 0 and 1 are cases of their own.
    bool pins = condition->kind == Condition::kZero && expr.multiples().size() == 1 && !is_small;
    return pins ? Failure::kEquation : Failure::kComparison;
  }
  return std::holds_alternative<Compute>(failed->action) ? Failure::kComparison : Failure::kInput;
}

std::string NumberGuards::claim_text(const Condition& condition) const {
  int64_t offset = condition.expr.constant_part();
  bool is_flipped = offset == INT64_MIN;
  Expr symbol = is_flipped ? offset - condition.expr : condition.expr - offset;
  auto origin = origins_->find(symbol_index(symbol));
  if (origin == origins_->end() || !origin->second.is_float) return cat(condition);
  return cat(symbol, " == ", python_float(std::bit_cast<double>(is_flipped ? offset : -offset)));
}

std::string NumberGuards::values_text(const std::vector<Arg>& args, const Numbers& numbers) const {
  std::vector<std::string> parts;
  for (const Arg& arg : args) {
    for (const Expr& symbol : arg.is_symbolic() ? symbols_in(expr_of(arg)) : Shape()) {
      auto found = origins_->find(symbol_index(symbol));
      Origin origin = found == origins_->end() ? Origin() : found->second;
      std::string value = text_of(python_number(origin.is_float ? Arg(SymbolicFloat{symbol}) : Arg(symbol), numbers));
      std::string part = cat(symbol, origin.text.empty() ? "" : " = ", origin.text, " is now ", value);
      if (std::ranges::count(parts, part) == 0) parts.push_back(part);
    }
  }
  return parts.empty() ? "" : cat("; ", join(parts));
}

std::string NumberGuards::failure_text(const Step& step, const Slots& slots, const Numbers& numbers) const {
  if (const auto* condition = std::get_if<Condition>(&step.action)) {
    return cat("the trace needs ", claim_text(*condition), values_text({condition->expr}, numbers));
  }
  if (const auto* computed = std::get_if<Compute>(&step.action)) {
    nb::object result = compute(*computed, numbers);
    return cat(call_text(*computed), result.is_valid() ? cat(" is now ", text_of(result)) : " now raises",
               values_text(computed->operands, numbers));
  }
  if (const auto* read = std::get_if<ReadNumber>(&step.action)) {
    return cat(step.subject, " is now ", text_of(slots[read->slot]), ", which has another sign or is too large");
  }
  const auto& read = std::get<ReadTensor>(step.action);
  std::vector<Arg> earlier;
  for (const Expr& size : read.type.sizes) {
    if (symbol_index(size) < read.first_new && !size.is_constant() && symbol_index(size) >= 0)
      earlier.emplace_back(size);
  }
  auto needs_two = [](const Expr& size) { return !size.is_constant() && size.range().low > 1; };
  return cat(step.subject, " had ", layout_text(read.type),
             std::ranges::any_of(read.type.sizes, needs_two) ? ", with symbols above 1," : "", " and now has ",
             layout_text(type_of(slots[read.slot])), values_text(earlier, numbers));
}

std::string NumberGuards::print() const {
  std::string text;
  for (const Step& step : steps_) {
    if (const auto* condition = std::get_if<Condition>(&step.action)) {
      text += condition->kind == Condition::kDefinition ? cat("  ", *condition)
                                                        : cat("  check(", claim_text(*condition), ")");
    } else if (const auto* computed = std::get_if<Compute>(&step.action)) {
      std::string result = fulmen::print(computed->result);
      text += computed->result.is<bool>() ? cat("  check(", call_text(*computed), " is ", result, ")")
                                          : cat("  ", result, " = ", call_text(*computed));
    } else if (const auto* read = std::get_if<ReadNumber>(&step.action)) {
      text += cat("  ", expr_of(read->symbol), " = v", read->slot);
    } else {
      const auto& [slot, type, first_new, is_exact] = std::get<ReadTensor>(step.action);
      Shape bound;
      for (const auto& [exprs, method] : {std::pair(&type.sizes, "size"), std::pair(&type.strides, "stride")}) {
        for (size_t dim = 0; dim < exprs->size(); ++dim) {
          const Expr& expr = (*exprs)[dim];
          if (symbol_index(expr) < first_new || std::ranges::count(bound, expr) > 0) continue;
          text += cat("  ", bound.emplace_back(expr), " = v", slot, ".", method, "(", dim, ")\n");
        }
      }
      text += cat("  check_layout(v", slot, ", [", join(type.sizes), "], [", join(type.strides), "])");
    }
    text += "\n";
  }
  return text;
}

}  // namespace fulmen::torch
