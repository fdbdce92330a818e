#include "symbolic/fit.h"

#include <algorithm>

#include "symbolic/bounds.h"
#include "symbolic/limits.h"

namespace fulmen {
namespace {

constexpr int64_t kLargestDivisor = 256;
constexpr int64_t kLongestSearch = 1 << 14;
constexpr size_t kMostPartsToPair = 24;

class Fitter {
 public:
  Fitter(std::vector<Observation> observations, const std::function<std::optional<int64_t>(const Numbers&)>& observe)
      : observations_(std::move(observations)), observe_(observe) {}

  bool fits(const Expr& expr) const {
    return std::ranges::all_of(observations_,
                               [&](const Observation& seen) { return try_evaluate(expr, seen.numbers) == seen.value; });
  }

  std::optional<Expr> constant() const { return checked(observations_[0].value); }

  // `part * a + b`.
  std::optional<Expr> line(const Expr& part) const {
    auto [run, rise] = widest_step(part);
    if (run == 0 || rise % run != 0) return std::nullopt;
    return attempt([&, slope = rise / run] { return shifted(part * slope); });
  }

  // `expr + b`.
  std::optional<Expr> shifted(const Expr& expr) const {
    return checked(expr + observations_[0].value - evaluate(expr, observations_[0].numbers));
  }

  // `(part + c) // d`, as convolutions give, or that times `d`, as padding gives.
  std::optional<Expr> staircase(const Expr& part) {
    auto [run, rise] = widest_step(part);
    if (run == 0 || rise <= 0) return std::nullopt;
    for (int64_t divisor = 2; divisor <= kLargestDivisor; ++divisor) {
      for (int64_t factor : {int64_t{1}, divisor}) {
        if (std::optional<Expr> found = staircase(part, divisor, factor)) return found;
      }
    }
    return std::nullopt;
  }

 private:
  std::optional<Expr> checked(const Expr& expr) const { return fits(expr) ? std::optional(expr) : std::nullopt; }

  // No step at all if the part overflows, as a product of sizes may where they are all large.
  std::pair<int64_t, int64_t> widest_step(const Expr& part) const {
    auto is_huge = [&](const Observation& seen) { return magnitude(part, seen.numbers) >= kUnbounded; };
    if (std::ranges::any_of(observations_, is_huge)) return {0, 0};
    auto [low, high] = std::ranges::minmax_element(
        observations_, {}, [&](const Observation& seen) { return evaluate(part, seen.numbers); });
    return {evaluate(part, high->numbers) - evaluate(part, low->numbers), high->value - low->value};
  }

  // The values of `c` that the observations allow.
  Range offsets(const Expr& part, int64_t divisor, int64_t factor) const {
    Range range{-kUnbounded, kUnbounded};
    for (const auto& [numbers, value] : observations_) {
      if (value % factor != 0 || value >= kUnbounded / kLargestDivisor) return {1, 0};
      int64_t least = value / factor * divisor - evaluate(part, numbers);
      range = {std::max(range.low, least), std::min(range.high, least + divisor - 1)};
    }
    return range;
  }

  std::optional<Expr> staircase(const Expr& part, int64_t divisor, int64_t factor) {
    Range range = offsets(part, divisor, factor);
    Numbers numbers = observations_.back().numbers;
    for (int64_t step = 0; range.low < range.high && step < kLongestSearch; ++step) {
      for (const Expr& symbol : symbols_in(part)) ++numbers[symbol_index(symbol)];
      int64_t at = evaluate(part, numbers);
      int64_t middle = range.low + (range.high - range.low) / 2;
      bool halves = quotient_of(at + middle, divisor) != quotient_of(at + middle + 1, divisor);
      bool splits = quotient_of(at + range.low, divisor) != quotient_of(at + range.high, divisor);
      if (!(step < kLongestSearch / 2 ? halves : splits)) continue;
      std::optional<int64_t> value = observe_(numbers);
      if (!value) return std::nullopt;
      observations_.push_back({numbers, *value});
      range = offsets(part, divisor, factor);
    }
    // Offsets that no value of the part tells apart are as good as each other.
    return range.low <= range.high ? std::optional(floor_div(part + range.low, divisor) * factor) : std::nullopt;
  }

  std::vector<Observation> observations_;
  const std::function<std::optional<int64_t>(const Numbers&)>& observe_;
};

}  // namespace

std::optional<Expr> fit(std::vector<Observation> observations, const std::vector<Expr>& parts,
                        const std::function<std::optional<int64_t>(const Numbers&)>& observe) {
  Fitter fitter(std::move(observations), observe);
  std::optional<Expr> found = fitter.constant();
  if (found) return found;
  if (auto same = std::ranges::find_if(parts, [&](const Expr& part) { return fitter.fits(part); }); same != parts.end())
    return *same;
  for (const Expr& part : parts) {
    if ((found = fitter.line(part))) return found;
  }
  size_t paired = std::min(parts.size(), kMostPartsToPair);
  for (size_t i = 0; i < paired; ++i) {
    for (const Expr& other : std::span(parts).first(i + 1)) {
      if ((found = fitter.line(parts[i] * other)) || (found = fitter.line(parts[i] + other)) ||
          (found = fitter.line(parts[i] - other)))
        return found;
    }
  }
  for (const Expr& part : parts) {
    if ((found = fitter.staircase(part))) return found;
  }
  return std::nullopt;
}

}  // namespace fulmen
