#include "driver/tracer/symbolizer.h"

#include <algorithm>

#include "base/text.h"
#include "torch/bridge.h"
#include "torch/numbers/program_numbers.h"
#include "torch/recorder/extrapolate.h"
#include "torch/tensor.h"

namespace fulmen::driver {
namespace {

// Sizes 0 and 1 broadcast and are laid out in their own ways, so they get their own compilations.
constexpr Range kUsualSizes{2, kUnbounded};
constexpr Range kAnySize{0, kUnbounded};
constexpr int64_t kSmallCount = 6;  // One that varies is soon 0 or 1.

// Calls that raise count towards no limit, and each may read under a new key.
constexpr size_t kMostObserved = 1 << 16;

std::string size_key(const std::string& subject, int dim) { return cat(subject, ".size(", dim, ")"); }

std::string without_indices(const std::string& path) {
  std::string rest;
  for (char letter : path) {
    if (letter < '0' || letter > '9' || !rest.ends_with('[')) rest += letter;
  }
  return rest;
}

bool is_symbolic(const Shape& exprs) { return !std::ranges::all_of(exprs, &Expr::is_constant); }

}  // namespace

int64_t Observations::observe(const std::string& key, int64_t value) {
  if (entries_.size() >= kMostObserved && !entries_.contains(key)) return 0;
  Entry& entry = entries_.try_emplace(key, Entry{value, 0}).first->second;
  entry.has_changed |= value != entry.first;
  entry.digest = (entry.digest ^ static_cast<uint64_t>(value)) * 0x9E3779B97F4A7C15ULL + 1;
  return entry.has_changed ? static_cast<int64_t>(entry.digest | 1) : 0;
}

TensorType Symbolizer::actual_type(nb::handle tensor) {
  TensorType type = torch::type_of(tensor);
  // By the time that a stage is retraced, a later one may have changed any of this in place.
  type.dtype = static_cast<DType>(ask_([&] { return static_cast<int64_t>(type.dtype); }));
  int64_t rank = ask_([&] { return type.rank(); });
  for (Shape* exprs : {&type.sizes, &type.strides}) {
    exprs->resize(rank);
    for (Expr& expr : *exprs) expr = ask_([&] { return expr.value(); });
  }
  return type;
}

// What was a symbol in an earlier piece need not be seen to change in this one. It may be a coincidence, so the made-up
// change ties it to no other.
int64_t Symbolizer::observe_input(const std::string& key, int dim, int64_t value) {
  if (std::ranges::count(observations_.likely_to_vary, std::pair(dim, value)) > 0)
    observations_.observe(key, static_cast<int64_t>(std::hash<std::string>()(key)));
  return observations_.observe(key, value);
}

// Where the tensors of a list differ in a size, it varies in all of them if it does in one. Were 0 and 1 set apart
// there, each pattern of them would be compiled.
std::optional<Range> Symbolizer::ragged_range(const std::string& key, int64_t value, bool has_changed) {
  std::string name = without_indices(key);
  if (name == key) return std::nullopt;
  int64_t least = ask_([&]() -> int64_t {
    if (observations_.families.size() >= kMostObserved) return -1;
    Observations::Family& family = observations_.families[name];
    family.is_uneven |= first_of_family_.try_emplace(name, value).first->second != value;
    family.varies |= has_changed;
    family.has_been_small |= value <= kSmallCount;
    if (!family.is_uneven || !family.varies) return -1;
    return family.has_been_small ? kAnySize.low : kUsualSizes.low;
  });
  return least < 0 ? std::nullopt : std::optional(Range{least, kUnbounded});
}

Expr Symbolizer::input_size(const TensorType& actual, int dim, const interpreter::Origin& origin, bool may_vary) {
  int64_t value = actual.sizes[dim].value();
  bool has_features = is_differentiable(actual.dtype) && dim == actual.rank() - 1 && (dim == 1 || dim == 2);
  std::string key = size_key(origin.path, dim);
  auto mark = observations_.marks.find(key);
  int64_t digest = ask_([&]() -> int64_t {
    if (!may_vary || !options_.sizes_vary) return 0;
    return has_features ? observations_.observe(key, value) : observe_input(key, dim, value);
  });
  bool is_marked = ask_([&] { return mark != observations_.marks.end(); }) != 0;
  std::optional<Range> ragged = may_vary ? ragged_range(key, value, digest != 0) : std::nullopt;
  if (!is_marked && digest == 0 && !ragged && !(may_vary && options_.arguments_vary && origin.is_argument))
    return value;
  Range range = ragged.value_or(kUsualSizes);
  if (is_marked) range = {ask_([&] { return mark->second.low; }), ask_([&] { return mark->second.high; })};
  if (value < range.low || value > range.high || range.low == range.high) return value;
  // Sizes that have always changed together are taken to be one.
  auto same = is_marked ? by_digest_.end() : by_digest_.find(digest);
  if (same != by_digest_.end() && current_value(same->second) == value) return same->second;
  Expr symbol = scalars_.new_size(value, range, key);
  if (digest != 0 && !is_marked) by_digest_[digest] = symbol;
  return symbol;
}

Shape Symbolizer::strides(const Shape& sizes, const TensorType& actual, const std::string& subject, bool always_vary) {
  return torch::explain_strides(sizes, actual, [&](int dim) -> Expr {
    std::string key = cat(subject, ".stride(", dim, ")");
    int64_t value = actual.strides[dim].value();
    bool has_changed = ask_([&] { return observations_.observe(key, value); }) != 0;
    return has_changed || always_vary ? scalars_.new_size(value, kUsualSizes, key) : value;
  });
}

TensorType Symbolizer::input_type(nb::handle tensor, Slot slot, const interpreter::Origin& origin) {
  for (nb::handle mark : torch::bridge().size_marks(tensor)) {
    Range range{nb::cast<int64_t>(mark[1]), mark[2].is_none() ? kUnbounded : nb::cast<int64_t>(mark[2])};
    observations_.marks[size_key(origin.path, nb::cast<int>(mark[0]))] = range;
  }
  bool may_vary =
      PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(torch::bridge().parameter_class.ptr())) == 0;
  int first_new = next_symbol();
  TensorType actual = actual_type(tensor);
  TensorType type = actual;
  for (int dim = 0; dim < type.rank(); ++dim) type.sizes[dim] = input_size(actual, dim, origin, may_vary);
  if (!may_vary && !is_symbolic(type.sizes)) return type;
  // Token ids and masks have no feature dimension, so if one size changes the others are likely to follow.
  if (!is_differentiable(type.dtype) && is_symbolic(type.sizes)) {
    for (int dim = 0; dim < type.rank(); ++dim) {
      std::string key = size_key(origin.path, dim);
      bool is_open = type.sizes[dim].is_constant() && type.sizes[dim] >= kUsualSizes.low;
      if (is_open && ask_([&] { return !observations_.marks.contains(key); }) != 0)
        type.sizes[dim] = scalars_.new_size(actual.sizes[dim].value(), kUsualSizes, key);
    }
  }
  type.strides = strides(type.sizes, actual, origin.path, options_.arguments_vary && is_symbolic(type.sizes));
  bool may_be_small =
      std::ranges::any_of(type.sizes, [](const Expr& size) { return !size.is_constant() && size.range().low < 2; });
  if (is_symbolic(type.sizes) || is_symbolic(type.strides))
    scalars_.read_tensor(slot, type, first_new, !may_be_small, origin.path);
  return type;
}

bool Symbolizer::varies(nb::handle number, const interpreter::Origin& origin) {
  return ask_([&] {
           if (!torch::can_be_symbolic(number)) return false;
           int64_t value = torch::symbol_value(number).value_or(0);
           bool is_variable = origin.path.find('.') == std::string::npos;  // An attribute is likelier to be a setting.
           bool has_changed =
               (is_variable ? observe_input(origin.path, -1, value) : observations_.observe(origin.path, value)) != 0;
           return has_changed || origin.is_likely_to_vary || (options_.arguments_vary && origin.is_argument);
         }) != 0;
}

nb::object Symbolizer::number(nb::handle number, Slot slot, const std::string& subject) {
  int64_t value = ask_([&] { return torch::symbol_value(number).value_or(0); });
  return torch::to_program(scalars_.read_number(slot, value, PyFloat_Check(number.ptr()), subject));
}

void Symbolizer::note_pins(const std::string& site, const std::vector<int>& symbols, const Values& operands,
                           EagerCall::Effects effects) {
  for (int symbol : symbols) {
    int64_t value = scalars_.assumptions.numbers()[symbol];
    auto demands_it = [&](const Value& operand) {
      return std::ranges::any_of(operand.sizes(),
                                 [&](const Expr& size) { return size.is_constant() && size == value; });
    };
    auto origin = scalars_.origins().find(symbol);
    bool is_own_case = value < kUsualSizes.low && !scalars_.is_programs_number(symbol);
    if (origin == scalars_.origins().end() || is_own_case || std::ranges::any_of(operands, demands_it)) continue;
    Observations::Pins& pins = observations_.pins[site];
    pins.values[origin->second.text] = value;
    pins.effects = {pins.effects.mutates || effects.mutates, pins.effects.is_random || effects.is_random};
  }
}

const Observations::Pins* Symbolizer::would_pin_anew(const std::function<std::string()>& site) {
  if (next_symbol() == 0) return nullptr;
  auto pins = observations_.pins.empty() ? observations_.pins.end() : observations_.pins.find(site());
  auto has_changed = [&](const auto& origin) {
    auto pin = pins->second.values.find(origin.second.text);
    return pin != pins->second.values.end() && pin->second != scalars_.assumptions.numbers()[origin.first] &&
           !scalars_.assumptions.is_pinned(origin.first);
  };
  auto is_due = [&] {
    return pins != observations_.pins.end() &&
           (pins->second.are_bound_to_change || std::ranges::any_of(scalars_.origins(), has_changed));
  };
  return ask_(is_due) != 0 ? &pins->second : nullptr;
}

// Each size is taken for one of an operand, or for a constant, until that turns out wrong.
TensorType Symbolizer::outcome_type(nb::handle tensor, Slot slot, const std::string& subject, const Values& operands,
                                    Sizing sizing) {
  Shape candidates;
  for (const Value& operand : operands)
    candidates.insert(candidates.end(), operand.sizes().begin(), operand.sizes().end());
  int first_new = next_symbol();
  TensorType actual = actual_type(tensor);
  TensorType type = actual;
  for (int dim = 0; dim < type.rank(); ++dim) {
    int64_t value = actual.sizes[dim].value();
    auto is_equal = [&](const Expr& size) { return current_value(size) == value; };
    auto same = std::ranges::find_if(candidates, is_equal);
    int from_end = type.rank() - dim;
    if (!operands.empty() && operands[0].rank() >= from_end && is_equal(operands[0].size(-from_end))) {
      same = candidates.begin() + (operands[0].rank() - from_end);
    }
    bool is_copied = same != candidates.end();
    bool counts_dims = sizing == Sizing::kFromValues && dim == 1 && type.rank() == 2 && !operands.empty() &&
                       value == operands[0].rank();
    bool is_free = (sizing == Sizing::kFromValues && dim == 0) || sizing == Sizing::kFromNumbers;
    is_free |= !is_copied && !counts_dims && value != 1 && (sizing != Sizing::kFromSizes || is_symbolic(candidates));
    if (counts_dims) is_copied = false;
    std::string key = size_key(subject, dim);
    is_free = is_free ||
              ask_([&] { return observations_.observe(key, is_copied ? candidates.begin() - same - 1 : value); }) != 0;
    if (is_free || is_copied) type.sizes[dim] = is_free ? scalars_.new_size(value, kAnySize, key) : *same;
  }
  type.strides = strides(type.sizes, actual, subject, false);
  scalars_.read_tensor(slot, type, first_new, false, subject);
  return type;
}

}  // namespace fulmen::driver
