#include "torch/numbers/scalars.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/error.h"
#include "symbolic/bounds.h"
#include "symbolic/limits.h"
#include "torch/bridge.h"

namespace fulmen::torch {
namespace {

constexpr int64_t kLargestExponent = 4;

thread_local Scalars* current_scalars = nullptr;

// Other integers are left to Python's own arithmetic. These can be compared, and pinned in part, without overflow.
bool is_tame(const Expr& expr) {
  return !is_unwieldy(expr) && magnitude(expr, Assumptions::current()->numbers()) < kUnbounded / 2;
}

std::optional<Arg> compare(std::string_view name, const Expr& a, const Expr& b) {
  if (name == "eq" || name == "ne") return decide_equal(a, b) == (name == "eq");
  if (name == "lt" || name == "ge") return (a < b) == (name == "lt");
  if (name == "gt" || name == "le") return (b < a) == (name == "gt");
  return std::nullopt;
}

std::optional<Expr> arithmetic(std::string_view name, const Expr& a, const Expr& b) {
  if (name == "add") return a + b;
  if (name == "sub") return a - b;
  if (name == "mul") return a * b;
  if (name == "mod") return floor_mod(a, b);
  if (name == "floordiv") return floor_div(a, b);
  if (name != "pow" || !b.is_constant() || b < 1 || b > kLargestExponent) return std::nullopt;
  Expr power = a;
  for (int64_t i = 1; i < b.value(); ++i) power = power * a;
  return power;
}

std::optional<Arg> operate_on_integers(std::string_view name, const Expr& a, const Expr& b) {
  if (!is_tame(a) || !is_tame(b)) return std::nullopt;
  if (std::optional<Arg> truth = compare(name, a, b)) return truth;
  if ((name == "floordiv" || name == "mod") && (b.is_constant() ? b == 0 : b <= 0)) return std::nullopt;
  std::optional<Expr> result = attempt([&] { return arithmetic(name, a, b); });
  return result && is_tame(*result) ? std::optional<Arg>(*result) : std::nullopt;
}

std::optional<Arg> plain_number(nb::handle object) {
  if (PyBool_Check(object.ptr())) return Arg(object.is(Py_True));
  if (PyFloat_CheckExact(object.ptr())) return Arg(PyFloat_AS_DOUBLE(object.ptr()));
  int64_t integer = 0;
  return PyLong_CheckExact(object.ptr()) && nb::try_cast(object, integer) ? std::optional(Arg(integer)) : std::nullopt;
}

}  // namespace

Scalars::Scalars(std::function<SourceLine()> current_line)
    : current_line_(std::move(current_line)), outer_(std::exchange(current_scalars, this)) {
  assumptions.current_line = [this] {
    if (on_decision) on_decision();
    return current_line_();
  };
}

Scalars::~Scalars() { current_scalars = outer_; }

Scalars* Scalars::current() {
  return current_scalars != nullptr && &current_scalars->assumptions == Assumptions::current() ? current_scalars
                                                                                               : nullptr;
}

void Scalars::add(NumberGuards::Action action, std::string subject) {
  guards_.add(assumptions.take_conditions());
  guards_.add(std::move(action), current_line_(), std::move(subject));
}

NumberGuards Scalars::take_guards() {
  guards_.add(assumptions.take_conditions());
  return std::exchange(guards_, NumberGuards(origins_));
}

bool Scalars::is_programs_number(int symbol) const {
  auto origin = origins_->find(symbol);
  return origin != origins_->end() && origin->second.text.find(".size(") == std::string::npos &&
         origin->second.text.find(".stride(") == std::string::npos;
}

Expr Scalars::new_size(int64_t value, Range range, std::string origin) {
  Expr symbol = assumptions.new_symbol(value, range);
  (*origins_)[symbol_index(symbol)] = {std::move(origin)};
  return symbol;
}

Arg Scalars::new_number(int64_t value, bool is_float, std::string origin) {
  // Knowing an integer's sign settles most questions about it.
  Range range{is_float || value < 0 ? -kUnbounded : 0, is_float || value >= 0 ? kUnbounded : -1};
  Expr symbol = assumptions.new_symbol(value, range);
  (*origins_)[symbol_index(symbol)] = {std::move(origin), is_float};
  return is_float ? Arg(SymbolicFloat{symbol}) : Arg(symbol);
}

void Scalars::read_tensor(Slot slot, const TensorType& type, int first_new, bool is_exact, std::string subject) {
  add(NumberGuards::ReadTensor{slot, type, first_new, is_exact}, std::move(subject));
}

Arg Scalars::read_number(Slot slot, int64_t value, bool is_float, std::string subject) {
  Arg symbol = new_number(value, is_float, subject);
  add(NumberGuards::ReadNumber{slot, symbol}, std::move(subject));
  return symbol;
}

std::optional<Arg> Scalars::compute(nb::handle function, const std::vector<Arg>& operands) {
  bool is_max = function.is(bridge().max);
  auto is_integer = [](const Arg& operand) { return operand.is<Expr>(); };
  std::optional<Range> range;
  if ((is_max || function.is(bridge().min)) && operands.size() == 2 && std::ranges::all_of(operands, is_integer)) {
    const Expr& a = operands[0].as<Expr>();
    const Expr& b = operands[1].as<Expr>();
    if (assumptions.known_less(b, a) == false) return is_max ? b : a;
    if (assumptions.known_less(a, b) == false) return is_max ? a : b;
    auto extreme = [&](int64_t x, int64_t y) { return is_max ? std::max(x, y) : std::min(x, y); };
    range = {extreme(a.range().low, b.range().low), extreme(a.range().high, b.range().high)};
  }
  size_t key = Arg(operands).hash();
  for (auto [entry, end] = computed_.equal_range(key); entry != end; ++entry) {
    if (entry->second.function.is(function) && entry->second.operands == operands) return entry->second.result;
  }
  nb::list values;
  for (const Arg& operand : operands) values.append(python_number(operand, assumptions.numbers()));
  nb::object result = nb::steal(PyObject_CallObject(function.ptr(), nb::tuple(values).ptr()));
  if (!result.is_valid()) PyErr_Clear();
  if (!result.is_valid() || !(PyBool_Check(result.ptr()) || can_be_symbolic(result))) return std::nullopt;
  NumberGuards::Compute step{nb::borrow(function), operands, result.is(Py_True)};
  if (std::optional<int64_t> value = symbol_value(result)) {
    std::string origin = cat(bridge().name_of(function), "(...)");
    step.result = range ? new_size(*value, *range, origin) : new_number(*value, PyFloat_Check(result.ptr()), origin);
  }
  if (step.result.is<bool>() && on_decision) on_decision();
  add(computed_.emplace(key, step)->second);
  return step.result;
}

bool has_symbols() { return Assumptions::current() != nullptr && !Assumptions::current()->numbers().empty(); }

// The bits of -0.0 are an integer that cannot be negated.
bool can_be_symbolic(nb::handle number) {
  return symbol_value(number).value_or(std::numeric_limits<int64_t>::min()) != std::numeric_limits<int64_t>::min();
}

Arg simplified(const Arg& number) {
  if (!number.is_symbolic()) return number;
  if (Assumptions::current() == nullptr) throw std::runtime_error("this number belongs to a tracing that is over");
  if (number.is<Expr>()) {
    // An equation may have made its factors too large. Its old form is as right as before.
    return attempt([&] { return Assumptions::current()->simplified(number.as<Expr>()); }).value_or(number.as<Expr>());
  }
  Expr bits = Assumptions::current()->simplified(number.as<SymbolicFloat>().bits);
  return bits.is_constant() ? Arg(std::bit_cast<double>(bits.value())) : Arg(SymbolicFloat{bits});
}

nb::object pin(const Arg& number) {
  Arg simple = simplified(number);
  if (simple.is<bool>()) return nb::bool_(simple.as<bool>());
  return simple.is_float() ? nb::object(nb::float_(simple.number())) : nb::object(nb::int_(simple.integer()));
}

void pin_sizes(const TensorType& type) {
  for (const Shape* exprs : {&type.sizes, &type.strides}) std::ranges::for_each(*exprs, &Expr::value);
}

Arg compute(nb::handle function, const std::vector<Arg>& operands, nb::object* other_result) {
  std::vector<Arg> simple;
  std::ranges::transform(operands, std::back_inserter(simple), simplified);
  if (Scalars* scalars = Scalars::current(); scalars != nullptr && std::ranges::any_of(simple, &Arg::is_symbolic)) {
    if (std::optional<Arg> result = scalars->compute(function, simple)) return *result;
  }
  nb::list values;
  for (const Arg& operand : simple) values.append(pin(operand));
  nb::object result = function(*values);
  if (std::optional<Arg> number = plain_number(result)) return *number;
  if (other_result == nullptr) throw std::overflow_error("the result is not a number that a tensor can hold");
  *other_result = result;
  return {};
}

Arg operate(const char* name, const std::vector<Arg>& operands, nb::object* other_result) {
  if (operands.size() == 2 && operands[0].is<Expr>() && operands[1].is<Expr>() && Assumptions::current() != nullptr) {
    Arg a = simplified(operands[0]);
    Arg b = simplified(operands[1]);
    if (std::optional<Arg> result = operate_on_integers(name, a.as<Expr>(), b.as<Expr>())) return *result;
  }
  return compute(bridge().operators.attr(name), operands, other_result);
}

}  // namespace fulmen::torch
