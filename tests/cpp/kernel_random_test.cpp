// Random programs of primitives, compared exactly with the reference. FULMEN_TEST_SEEDS=first:count runs others.
#include <algorithm>
#include <bit>

#include "kernel_harness.h"
#include "loops/scatters.h"
#include "ops/accumulation.h"
#include "runtime/kernel.h"
#include "runtime/kernels/files.h"
#include "runtime/kernels/nvrtc.h"
#include "runtime/without_gpu.h"
#include "symbolic/assumptions.h"
#include "symbolic/polynomial.h"

namespace fulmen::testing {
namespace {

using ops::Term;

// Uses only operations whose results are exactly defined, and reduces only small whole numbers.
class Generator {
 public:
  Generator(Sketch& sketch, unsigned seed, bool is_symbolic = false) : sketch_(sketch), b_(sketch.b), random_(seed) {
    bool is_large = seed % (is_symbolic ? 4 : 8) == (is_symbolic ? 3 : 7);
    max_elements_ = is_large ? 1 << 18 : 1 << 12;
    if (is_symbolic) {
      symbols_ = {sketch.symbol(is_large ? 601 : 19), sketch.symbol(is_large ? 112 : 24),
                  sketch.symbol(is_large ? 523 : 13, {0, kUnbounded})};
      factor_ = SymbolicFloat{sketch.symbol(std::bit_cast<int64_t>(0.3), {-kUnbounded, kUnbounded})};
    }
    // What this learns about the order of strides only lays out results, which is right in any order.
    Assumptions assumptions;
    assumptions.set_numbers(sketch.numbers);
    Assumptions::Scope scope(&assumptions);
    values_.push_back(input(shape(), dtype()));
    for (int64_t steps = 3 + below(14); steps > 0; --steps) {
      Value next = step(sketch.term(recent()));
      if (next.numel().estimate() <= 4 * max_elements_) values_.push_back(next);
    }
    sketch.output(values_.back());
    for (int64_t more = below(4); more > 0; --more) sketch.output(values_[below(std::ssize(values_))]);
    has_tied_symbols = assumptions.eliminated_count() > 0;
  }

  // If so, the program is not valid for other numbers.
  bool has_tied_symbols = false;

 private:
  int64_t below(int64_t count) { return static_cast<int64_t>(random_() % count); }
  int any_dim(const Value& x) { return static_cast<int>(below(x.rank())); }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }

  DType dtype() { return below(2) == 0 ? pick({DType::kF32, DType::kBF16}) : static_cast<DType>(below(10)); }
  Value recent() { return values_[values_.size() - 1 - below(below(3) == 0 ? std::ssize(values_) : 1)]; }

  Expr symbolic_size() {
    const Expr& s = symbols_[below(3)];
    return pick<Expr>(
        {s, s, s, s, s, s + 1, s * 4, floor_div(s, 2), symbols_[0] - 1, symbols_[1] - 2, s + symbols_[0]});
  }

  Shape symbolic_shape() {
    Shape sizes = {symbolic_size()};
    for (int rank = pick({1, 2, 2, 2, 3, 3, 3, 4}); rank > 1; --rank) {
      Expr size = below(2) == 0 ? symbolic_size() : pick({1, 3, 8, 8, 16, 17, 64, 96, 256});
      sizes.push_back((product(sizes) * size).estimate() <= 2 * max_elements_ ? size : pick({1, 2, 4}));
    }
    if (below(2) == 0) std::ranges::shuffle(sizes, random_);
    return sizes;
  }

  Shape shape() {
    if (!symbols_.empty()) return symbolic_shape();
    bool is_large = max_elements_ > 1 << 12;
    Shape sizes;
    for (int rank = pick({0, 1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4}) - (is_large ? 1 : 0); rank > 0; --rank) {
      int64_t size = pick({1, 2, 3, 4, 5, 8, 8, 12, 16, 17, 32, 64, 96, 131, 256, 1031, 2048});
      sizes.emplace_back(product(sizes) * size <= max_elements_ ? size : pick({1, 2, 4}));
    }
    if (is_large) sizes.push_back(floor_div(max_elements_, product(sizes)) + pick({0, 0, 1}));
    if (!sizes.empty() && below(24) == 0) sizes[0] = 0;
    std::ranges::shuffle(sizes, random_);
    return sizes;
  }

  Dims shuffled_dims(int rank) {
    Dims dims = all_dims(rank);
    std::ranges::shuffle(dims, random_);
    return dims;
  }

  Term input(const Shape& sizes, DType type) {
    int rank = static_cast<int>(sizes.size());
    Shape padded = sizes;
    for (Expr& size : padded) size = size + (below(10) == 0 ? pick({1, 8}) : 0);
    Shape strides = dense_strides(padded, below(4) == 0 ? shuffled_dims(rank) : all_dims(rank));
    if (rank > 0 && below(12) == 0) strides[below(rank)] = 0;
    return sketch_.input({type, sketch_.device, sizes, strides});
  }

  // Something that broadcasts to the shape of `x`, from earlier values where possible.
  Term partner(const Term& x) {
    Shape sizes = x.value.sizes();
    for (int attempt = 0; attempt < 4; ++attempt) {
      const Value& other = values_[below(std::ssize(values_))];
      if (other != x.value && other.numel() == x.value.numel())
        return converted(x.of(ops::reshape(b_, other, sizes)), x.value.dtype());
    }
    for (Expr& size : sizes) size = below(3) == 0 ? Expr(1) : size;
    return input(sizes, x.value.dtype());
  }

  static Term tamed(const Term& x, int limit) {
    if (!is_floating(x.value.dtype())) return x;
    return ops::where(x.is_nan(), 1, x(prims::kMaximum, -limit)(prims::kMinimum, limit));
  }

  static Term converted(const Term& x, DType type) { return (is_floating(type) ? x : tamed(x, 100)).to(type); }

  Value elementwise(const Term& x) {
    DType type = x.value.dtype();
    if (below(4) == 0) return ops::where(x(*pick({&prims::kLt, &prims::kGe, &prims::kNe}), partner(x)), x, partner(x));
    if (type == DType::kBool)
      return below(3) == 0 ? ~x : x(*pick({&prims::kBitwiseXor, &prims::kAdd, &prims::kMul}), partner(x));
    if (below(4) == 0) return x(*pick({&prims::kNeg, &prims::kAbs, &prims::kSign, &prims::kFloor, &prims::kRound}));
    if (below(4) == 0) return x(*pick({&prims::kDiv, &prims::kFmod, &prims::kMul, &prims::kSub}), pick({3, 7}));
    if (!symbols_.empty() && below(4) == 0)
      return is_floating(type) && below(2) == 0 ? x * factor_ : x + symbolic_size();
    if (is_floating(type) && below(4) == 0) return x(prims::kAbs)(prims::kSqrt);
    return x(*pick({&prims::kAdd, &prims::kSub, &prims::kMul, &prims::kMaximum, &prims::kMinimum}), partner(x));
  }

  Value reduced(const Term& x) {
    Dims dims = below(2) == 0 ? Dims{x.value.rank() - 1} : shuffled_dims(x.value.rank());
    dims.resize(1 + below(std::ssize(dims)));
    std::ranges::sort(dims);
    const OpInfo* op = x.value.numel() == 0 || (x.value.numel().range().low <= 0 && !is_floating(x.value.dtype()))
                           ? &prims::kSum
                           : pick({&prims::kSum, &prims::kSum, &prims::kAmax, &prims::kAmin, &prims::kProd});
    Value operand = x;
    if (is_floating(x.value.dtype()) && op == &prims::kSum) operand = tamed(x, 8)(prims::kRound);
    if (is_floating(x.value.dtype()) && op == &prims::kProd) operand = x(prims::kSign);
    Term result = x.of(ops::reduce(b_, *op, operand, dims, true));
    if (below(3) == 0) return ops::squeeze(b_, result, dims);
    values_.push_back(result);
    return x(prims::kMaximum, result.to(x.value.dtype()));
  }

  // Along the rows and down the columns at once, as in a norm's backward.
  Value reduced_both_ways(const Term& x) {
    if (x.value.rank() < 2) return x;
    Term small = tamed(x.to(DType::kF32), 8)(prims::kRound);
    sketch_.output(small.sum(all_dims(x.value.rank() - 1)));
    return small - small.sum({x.value.rank() - 1});
  }

  Value regrouped(const Value& x) {
    Shape factors;
    for (const Expr& size : x.sizes()) {
      int64_t unit = content(size) % 4 == 0 && below(2) == 0 ? 4 : 1;
      factors.push_back(floor_div(size, unit));
      if (unit > 1) factors.emplace_back(unit);
    }
    if (below(3) == 0) std::ranges::shuffle(factors, random_);
    Shape sizes = {1};
    for (const Expr& factor : factors) {
      if (sizes.size() < 4 && sizes.back() != 1 && below(2) == 0) sizes.emplace_back(1);
      sizes.back() = sizes.back() * factor;
    }
    return ops::reshape(b_, x, sizes);
  }

  // A place in [0, size].
  Expr somewhere(const Expr& size) { return size.is_constant() ? below(size.value() + 1) : floor_div(size, 3); }

  Value reshaped(const Value& x) {
    if (!x.numel().is_constant()) return regrouped(x);
    int64_t rest = x.numel().value();
    Shape sizes;
    for (int64_t factor : {pick({1, 2, 3, 4, 17}), pick({2, 8, 16, 131})}) {
      if (rest % factor != 0) continue;
      sizes.emplace_back(factor);
      rest /= factor;
    }
    sizes.emplace_back(rest);
    std::ranges::shuffle(sizes, random_);
    return ops::reshape(b_, x, sizes);
  }

  struct Cut {
    int dim;
    Expr start, length, step;
  };

  Cut cut(const Value& x) {
    int dim = any_dim(x);
    const Expr& size = x.size(dim);
    Expr start = pick<Expr>({0, floor_div(size, 2), somewhere(size)});
    Expr step = !symbols_.empty() && below(8) == 0 ? symbols_[1] : pick({1, 1, 1, 2, 3});
    Expr most = floor_div(size - start + step - 1, step);
    return {dim, start, pick({most, most, floor_div(most + 1, 2), somewhere(most)}), step};
  }

  Value joined(const Term& x) {
    int dim = any_dim(x);
    const Expr& size = x.value.size(dim);
    if (size.range().high < 2) return x;
    Values parts;
    for (int count = pick({2, 2, 2, 3, 3, 5, 19}); count > 0; --count) {
      Value source = below(2) == 0 ? x.value : ops::broadcast(b_, partner(x), x.value.sizes());
      Expr start = pick<Expr>({0, floor_div(size, 2), somewhere(floor_div(size, 2))});
      parts.push_back(ops::slice(b_, source, dim, start, pick({size - start, floor_div(size, 2)})));
    }
    return b_.emit_one(prims::kCat, {parts, dim});
  }

  Value gathered(const Term& x) {
    int dim = any_dim(x);
    Shape sizes = x.value.sizes();
    Expr size = std::exchange(sizes[dim], pick({1, 1, 4, 7}));
    if (size.range().low <= 0) return x;
    return b_.emit_one(prims::kGather, {x, dim, indices(sizes, size)});
  }

  // Below `size`, and repeated along some dimensions.
  Value indices(const Shape& sizes, const Expr& size) {
    Shape index_sizes = sizes;
    for (Expr& extent : index_sizes) extent = below(2) == 0 ? Expr(1) : extent;
    Term index = input(index_sizes, DType::kI64)(prims::kAbs);
    if (size.range().low < 101) index.value = size == 1 ? index * 0 : index(prims::kFmod, size);
    return ops::broadcast(b_, b_.emit_one(prims::kCheckIndex, {index, size, "IndexError"}), sizes);
  }

  static Term exact_terms(const Term& x) { return is_floating(x.value.dtype()) ? tamed(x, 8)(prims::kRound) : x; }

  Value scanned(const Term& x) {
    bool multiplies = below(4) == 0 && x.value.dtype() != DType::kBool;
    Term operand = multiplies ? x(prims::kSign) : exact_terms(x);
    Term result = x.of(prims::scan(b_, multiplies ? prims::kProd : prims::kSum, operand, any_dim(x), below(2) == 0));
    return below(2) == 0 ? result : result(prims::kMaximum, converted(x, result.value.dtype()));
  }

  Value scattered(const Term& x) {
    int dim = any_dim(x);
    Shape sizes = x.value.sizes();
    sizes[dim] = symbols_.empty() || below(2) == 0 ? pick({1, 4, 7, 150}) : symbols_[0];
    if (below(6) == 0) sizes.back() = sizes.back() + 3;
    if (product(sizes).estimate() > 4 * max_elements_) return x;
    // A sum of halves may be rounded at each step.
    Term source = exact_terms(x).wide();
    Value base = exact_terms(input(sizes, source.value.dtype()));
    Value index = indices(x.value.sizes(), sizes[dim]);
    return b_.emit_one(prims::kScatterReduce, {base, dim, index, source, pick({"sum", "sum", "amax", "amin"})});
  }

  // Two reductions, as a sorted scatter has.
  Value reduced_in_segments(const Term& x) {
    int dim = any_dim(x);
    const Expr& size = x.value.size(dim);
    if (size.range().low <= 0) return x;
    Shape rows = {symbols_.empty() || below(2) == 0 ? pick({1, 2, 9}) : symbols_[0]};
    Term source = exact_terms(x).wide();
    auto reduce = [&](const Value& order) {
      Value begins = indices(rows, size + 1);
      Value ends = indices(rows, size + 1);
      return x.of(
          b_.emit_one(loops::kReduceSegments, {source, dim, begins, ends, pick({"sum", "amax"}), pick({1, 8}), order}));
    };
    Term first = reduce(indices({size}, size));
    return first(prims::kMaximum, reduce({}));
  }

  Value step(const Term& x) {
    const Value& value = x.value;
    switch (below(value.rank() == 0 ? 8 : 25)) {
      case 0:
        return converted(x, dtype());
      case 1:
        return reshaped(value);
      case 2:
        return b_.emit_one(kOpaque, {x});
      case 3: {
        Shape sizes = value.sizes();
        sizes.insert(sizes.begin(), pick({2, 5, 8}));
        return value.rank() < 4 ? ops::broadcast(b_, value, sizes) : value;
      }
      case 8:
        return ops::permute(b_, value, shuffled_dims(value.rank()));
      case 9: {
        Cut part = cut(value);
        return ops::slice(b_, value, part.dim, part.start, part.length, part.step);
      }
      case 10: {
        Cut part = cut(value);
        Value source = ops::slice(b_, ops::broadcast(b_, partner(x), value.sizes()), part.dim, 0, part.length);
        return b_.emit_one(prims::kUpdateSlice, {x, source, part.dim, part.start, part.step});
      }
      case 11:
        return joined(x);
      case 12:
        return gathered(x);
      case 13:
        return x(prims::kMaximum,
                 x.of(ops::positions(b_, value.sizes(), any_dim(value), sketch_.device)).to(value.dtype()));
      case 14:
        return ops::copy(b_, value, dense_strides(value.sizes(), shuffled_dims(value.rank())));
      case 15:
      case 16:
      case 17:
      case 18:
        return reduced(x);
      case 19:
        return reduced_both_ways(x);
      case 20:
      case 21:
        return scanned(x);
      case 22:
      case 23:
        return scattered(x);
      case 24:
        return reduced_in_segments(x);
      default:
        return elementwise(x);
    }
  }

  Sketch& sketch_;
  Builder& b_;
  std::mt19937 random_;
  int64_t max_elements_;
  Values values_;
  Shape symbols_;
  Arg factor_;
};

std::pair<unsigned, unsigned> seeds(unsigned usual_count) {
  std::string chosen = kernels::environment("FULMEN_TEST_SEEDS");
  if (chosen.empty()) return {0, usual_count};
  unsigned first = std::stoul(chosen);
  return {first, first + std::stoul(chosen.substr(chosen.find(':') + 1))};
}

using RandomPrograms = OnEachDevice;

TEST_P(RandomPrograms, MatchTheReference) {
  for (auto [seed, end] = seeds(40); seed < end; ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    Sketch sketch(device());
    Generator generator(sketch, seed);
    EXPECT_TRUE(sketch.matches_reference(0, seed % 5 == 4 ? 1 : 0));
  }
}

TEST_P(RandomPrograms, WithSymbolsMatchTheReferenceAtEverySize) {
  int tested = 0;
  for (auto [seed, end] = seeds(24); seed < end; ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    Sketch sketch(device());
    if (Generator(sketch, seed, true).has_tied_symbols) continue;
    ++tested;
    auto bits = [](double number) { return std::bit_cast<int64_t>(number); };
    for (const Numbers& numbers : {Numbers(sketch.numbers), Numbers{2, 2, 0, bits(-2)}, Numbers{2, 3, 1, bits(1e30)},
                                   Numbers{16, 8, 24, bits(-0.0)}, Numbers{37, 5, 3, bits(1.1)}}) {
      sketch.numbers = numbers;
      EXPECT_TRUE(sketch.matches_reference(0, seed % 5 == 4 ? 1 : 0));
    }
  }
  EXPECT_GT(tested, 0);
}

FULMEN_ON_EACH_DEVICE(RandomPrograms);

TEST(RandomTraces, FuseIntoValidTraces) {
  for (auto [seed, end] = seeds(300); seed < end; ++seed) {
    Sketch sketch({seed % 2 == 0 ? Device::kCpu : Device::kCuda, 0});
    if (Generator(sketch, seed, seed % 3 == 0).has_tied_symbols) continue;
    EXPECT_NO_THROW(sketch.fused()) << "seed " << seed;
  }
}

TEST(RandomTraces, CompileWithNvrtc) {
  if (!kernels::has_nvrtc()) GTEST_SKIP() << "no NVRTC";
  for (auto [seed, end] = seeds(16); seed < end; ++seed) {
    Sketch sketch;
    if (Generator(sketch, seed, seed % 2 == 1).has_tied_symbols) continue;
    EXPECT_NO_THROW(compile_trace_for_cuda(sketch.trace, seed % 4 == 3 ? "sm_75" : "sm_90")) << "seed " << seed;
  }
}

}  // namespace
}  // namespace fulmen::testing
