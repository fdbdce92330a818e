#include "torch/recorder/extrapolate.h"

#include <algorithm>

#include "symbolic/assumptions.h"
#include "symbolic/fit.h"
#include "torch/api.h"
#include "torch/tensor.h"

namespace fulmen::torch {
namespace {

// Far enough from any likely size to get past a `min` or a `max`, and odd, so that rounding shows.
constexpr int64_t kFarStep = 10'007;

void add_part(Shape& parts, const Expr& part) {
  Expr simple = Assumptions::current()->simplified(part);
  if (!simple.is_constant() && std::ranges::count(parts, simple) == 0) parts.push_back(simple);
}

void add_integers(Shape& parts, const Arg& arg) {
  if (arg.is<Expr>()) add_part(parts, arg.as<Expr>());
  if (!arg.is<Arg::List>()) return;
  for (const Arg& item : arg.as<Arg::List>()) add_integers(parts, item);
}

class Prober {
 public:
  Prober(const Args& args, const std::function<nb::object(const Numbers&)>& infer)
      : infer_(infer), assumptions_(*Assumptions::current()), base_(assumptions_.numbers()) {
    for (const Value& operand : args.tensors()) {
      for (const Expr& size : operand.sizes()) add_part(sizes_, size);
      for (const Expr& stride : operand.strides()) add_part(strides_, stride);
    }
    for (const Arg& arg : args.positional) add_integers(sizes_, arg);
    for (const auto& [name, arg] : args.keywords) add_integers(sizes_, arg);
    for (const Shape* parts : {&sizes_, &strides_}) {
      for (const Expr& part : *parts) {
        for (const Expr& symbol : symbols_in(part)) add_part(symbols_, symbol);
      }
    }
    for (const Value& operand : args.tensors()) add_part(sizes_, operand.numel());
  }

  // Gives nothing if it had to eliminate a symbol.
  std::optional<Extrapolation> run() {
    Extrapolation result{.example = infer_(assumptions_.numbers()), .is_symbolic = !symbols_.empty()};
    if (result.example.is(Py_NotImplemented)) return result;
    samples_.push_back(read(assumptions_.numbers(), result.example));
    if (!take_samples()) return std::nullopt;
    for (size_t position = 0; position < samples_[0].leaves.size(); ++position) {
      std::optional<Extrapolation::Leaf> leaf = fit_leaf(position);
      if (!leaf) return std::nullopt;
      result.leaves.push_back(*std::move(leaf));
    }
    return result;
  }

 private:
  struct Sample {
    Numbers numbers;
    std::vector<std::vector<int64_t>> leaves;  // A tensor's sizes and then its strides, or an int.
    std::string form;                          // All else about the result.
  };

  static Sample read(const Numbers& numbers, nb::handle returned) {
    Sample sample{numbers};
    for (const nb::object& leaf : leaves(returned)) {
      std::vector<int64_t>& values = sample.leaves.emplace_back();
      if (is_tensor(leaf)) {
        TensorType type = type_of(leaf);
        for (const Shape* part : {&type.sizes, &type.strides})
          std::ranges::transform(*part, std::back_inserter(values), &Expr::value);
        sample.form += cat(short_name(type.dtype), type.rank(), ",");
      } else if (PyLong_CheckExact(leaf.ptr())) {
        values.push_back(nb::cast<int64_t>(leaf));
      } else {
        sample.form += text_of(leaf);
      }
    }
    return sample;
  }

  std::optional<Sample> probe(const Numbers& numbers) const {
    nb::object returned = infer_(numbers);
    return returned.is(Py_NotImplemented) ? std::nullopt : std::optional(read(numbers, returned));
  }

  int64_t now(const Expr& expr) const { return evaluate(expr, assumptions_.numbers()); }

  bool try_at(const Shape& symbols, int64_t value) {
    Numbers numbers = base_;
    for (const Expr& symbol : symbols) numbers[symbol_index(symbol)] = value;
    std::optional<Sample> sample = probe(numbers);
    if (!sample) return false;
    samples_.push_back(*std::move(sample));
    return true;
  }

  // Doubling keeps what must divide it.
  bool try_near(const Expr& symbol) {
    int64_t value = evaluate(symbol, base_);
    return try_at({symbol}, value + 1) || try_at({symbol}, value * 2 + (value == 0 ? 8 : 0));
  }

  // A size of 0 or 1 hides the products that it is a factor of, so further samples start from larger ones.
  void leave_small_sizes() {
    for (const Expr& symbol : symbols_) {
      auto is_small = [&](const Expr& size) {
        int64_t value = evaluate(size, base_);
        return (value == 0 || value == 1) && std::ranges::count(symbols_in(size), symbol) > 0;
      };
      for (int64_t step : {3, 2, 1}) {
        if (std::ranges::any_of(sizes_, is_small) && try_at({symbol}, evaluate(symbol, base_) + step)) {
          base_ = samples_.back().numbers;
        }
      }
    }
    if (base_ == assumptions_.numbers()) return;
    for (const Expr& symbol : symbols_) try_near(symbol);
  }

  bool take_samples() {
    Shape stuck;
    std::ranges::copy_if(symbols_, std::back_inserter(stuck), [&](const Expr& symbol) { return !try_near(symbol); });
    if (!stuck.empty()) {
      auto ties = [&](const Expr& symbol) { return tie(symbol, stuck); };
      if (std::none_of(stuck.rbegin(), stuck.rend(), ties)) assumptions_.pin(stuck.back());
      return false;
    }
    leave_small_sizes();
    Numbers all_far = base_;
    for (const Expr& symbol : symbols_) {
      int64_t value = evaluate(symbol, base_);
      int64_t far = value + kFarStep + 2 * symbol_index(symbol);
      if (value > 2 && !known_less(2, symbol)) try_at({symbol}, 2);
      if (known_less(symbol, far) || !(try_at({symbol}, far) || try_at({symbol}, value * kFarStep))) continue;
      all_far[symbol_index(symbol)] = samples_.back().numbers[symbol_index(symbol)];
    }
    if (std::optional<Sample> sample = symbols_.size() > 1 ? probe(all_far) : std::nullopt)
      samples_.push_back(*std::move(sample));
    auto is_alike = [&](const Sample& sample) {
      return sample.form == samples_[0].form && sample.leaves.size() == samples_[0].leaves.size();
    };
    if (std::ranges::all_of(samples_, is_alike)) return true;
    assumptions_.pin(symbols_.back());
    return false;
  }

  // A symbol that cannot change alone may have to equal another size.
  bool tie(const Expr& symbol, const Shape& stuck) {
    Shape alike;
    std::ranges::copy_if(stuck, std::back_inserter(alike),
                         [&](const Expr& other) { return now(other) == now(symbol); });
    for (const Shape& group : {Shape{symbol}, alike}) {
      for (const Expr& size : sizes_) {
        if (now(size) != now(symbol) || std::ranges::count(symbols_in(size), symbol) > 0) continue;
        Numbers numbers = assumptions_.numbers();
        for (const Expr& inner : symbols_in(size)) numbers[symbol_index(inner)] = std::max<int64_t>(now(inner) * 2, 2);
        for (const Expr& member : group) numbers[symbol_index(member)] = evaluate(size, Numbers(numbers));
        if (!probe(numbers)) continue;
        for (const Expr& member : group) decide_equal(member, size);
        return true;
      }
    }
    return false;
  }

  std::optional<Expr> fit_value(size_t position, size_t index, const Shape& parts,
                                const std::function<bool(const std::vector<int64_t>&)>& counts) {
    std::vector<Observation> observations;
    for (const Sample& sample : samples_) {
      if (counts(sample.leaves[position])) observations.push_back({sample.numbers, sample.leaves[position][index]});
    }
    if (observations.empty()) return std::nullopt;
    return fit(std::move(observations), parts, [&](const Numbers& numbers) -> std::optional<int64_t> {
      std::optional<Sample> sample = probe(numbers);
      return sample && sample->form == samples_[0].form ? std::optional(sample->leaves[position][index]) : std::nullopt;
    });
  }

  // Pins a symbol on which an unexplained value depends.
  std::nullopt_t give_up(size_t position, size_t index) {
    for (const Sample& sample : samples_) {
      if (sample.leaves[position][index] == samples_[0].leaves[position][index]) continue;
      assumptions_.pin(*std::ranges::find_if(
          symbols_, [&](const Expr& symbol) { return evaluate(symbol, sample.numbers) != now(symbol); }));
      return std::nullopt;
    }
    assumptions_.pin(symbols_.back());
    return std::nullopt;
  }

  std::optional<Extrapolation::Leaf> fit_leaf(size_t position) {
    auto always = [](const std::vector<int64_t>&) { return true; };
    const size_t count = samples_[0].leaves[position].size();
    Extrapolation::Leaf leaf;
    for (size_t index = 0; index < (count + 1) / 2; ++index) {
      std::optional<Expr> value = fit_value(position, index, sizes_, always);
      if (!value) return give_up(position, index);
      count == 1 ? void(leaf.integer = *value) : leaf.sizes.push_back(*value);
    }
    const int rank = static_cast<int>(leaf.sizes.size());
    auto is_full = [&](const std::vector<int64_t>& values) {
      return std::count(values.begin(), values.begin() + rank, 0) == 0;
    };
    for (int dim = 0; dim < rank && product(leaf.sizes) != 0; ++dim) {
      auto shows_strides = [&](const Sample& sample) {
        return is_full(sample.leaves[position]) && sample.leaves[position][dim] > 1;
      };
      if (!leaf.sizes[dim].is_constant() && std::ranges::none_of(samples_, shows_strides))
        return give_up(position, dim);
    }
    const std::vector<int64_t> largest = samples_.back().leaves[position];
    Dims inner_first = all_dims(rank);
    std::ranges::sort(inner_first, {}, [&](int dim) { return std::tuple(largest[rank + dim], largest[dim], -dim); });
    Shape parts;
    leaf.strides.resize(rank);
    for (int dim : inner_first) {
      auto matters = [&](const std::vector<int64_t>& values) { return is_full(values) && values[dim] > 1; };
      Shape all = parts;
      for (const Shape* more : {&strides_, &sizes_}) all.insert(all.end(), more->begin(), more->end());
      std::optional<Expr> stride = fit_value(position, rank + dim, all, is_full);
      if (!stride) stride = fit_value(position, rank + dim, all, matters);
      if (!stride && leaf.sizes[dim] != 1 && product(leaf.sizes) != 0) return give_up(position, rank + dim);
      leaf.strides[dim] = stride.value_or(largest[rank + dim]);
      parts.insert(parts.begin(), leaf.strides[dim] * leaf.sizes[dim]);
    }
    return leaf;
  }

  const std::function<nb::object(const Numbers&)>& infer_;
  Assumptions& assumptions_;
  Numbers base_;  // From which each sample differs in a symbol or two.
  Shape symbols_;
  Shape sizes_, strides_;        // The symbolic ones among the arguments.
  std::vector<Sample> samples_;  // This call's comes first.
};

}  // namespace

Extrapolation extrapolate(const Args& args, const std::function<nb::object(const Numbers&)>& infer) {
  while (true) {
    if (std::optional<Extrapolation> result = Prober(args, infer).run()) return *std::move(result);
  }
}

Shape explain_strides(const Shape& sizes, const TensorType& actual, const std::function<Expr(int dim)>& other) {
  // An empty tensor may have a stride of 0 where a size of 0 is a factor.
  auto stride_of = [&](int dim) {
    return std::max<int64_t>(actual.strides[dim].value(), actual.numel() == 0 && is_symbolic({.sizes = sizes}) ? 1 : 0);
  };
  Dims inner_first = all_dims(actual.rank());
  // A dimension that has one element only in this call lies inside another that has the same stride.
  std::ranges::sort(inner_first, {}, [&](int dim) {
    return std::tuple(stride_of(dim), sizes[dim].is_constant() || actual.sizes[dim] > 1, -dim);
  });
  std::vector<std::pair<int64_t, Expr>> known = {{0, 0}, {1, 1}};
  Shape strides(sizes.size());
  for (int dim : inner_first) {
    int64_t value = stride_of(dim);
    auto found = std::find_if(known.rbegin(), known.rend(), [&](const auto& entry) { return entry.first == value; });
    strides[dim] = found == known.rend() ? other(dim) : found->second;
    known.emplace_back(value, strides[dim]);
    if (sizes[dim] != 0)
      known.emplace_back(value * std::max<int64_t>(actual.sizes[dim].value(), 1), strides[dim] * sizes[dim]);
  }
  return strides;
}

}  // namespace fulmen::torch
