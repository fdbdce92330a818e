#include "fusion/look_alikes.h"

#include <algorithm>
#include <mutex>
#include <numeric>
#include <set>
#include <typeinfo>

#include "base/fork_safe_mutex.h"
#include "loops/runs.h"
#include "ops/prims.h"
#include "symbolic/bounds.h"
#include "symbolic/polynomial.h"

namespace fulmen::fusion {
namespace {

using namespace kernels;
using loops::Instruction;
using loops::Program;

// No trace has this many symbols.
constexpr int kFirstPlaceholder = 1 << 28;

// So many look-alikes are compiled one by one. A large kernel gains more from knowing its sizes, and waits longer.
constexpr size_t kMostVariants = 4;
constexpr size_t kMostLargeVariants = 32;
constexpr int64_t kLeastLargeElements = 1 << 14;

// A lifted number keeps its remainder by up to this, which shows what vectors divide.
constexpr int64_t kWidestUnit = 16;

// A CUDA kernel takes 4 KiB of arguments.
constexpr size_t kMostArguments = 320;

constexpr Range kAnyValue{-kUnbounded, kUnbounded};

// The part of an index that is the same for every element.
Expr offset_in(const Expr& index) {
  if (!has_symbols(index)) return index.constant_part();
  for (const auto& [coefficient, atoms] : collect_indices(index)) {
    if (atoms == 1) return coefficient;
  }
  return 0;
}

// The compiler makes much better code for a known divisor or exponent.
std::vector<bool> find_telling_constants(const Program& program) {
  std::vector<bool> is_telling(program.instructions.size());
  for (const Instruction& user : program.instructions) {
    if (user.op == &prims::kPow || user.op == &prims::kFmod || (user.op == &prims::kDiv && !is_floating(user.dtype)))
      is_telling[user.operands[1]] = true;
  }
  return is_telling;
}

// A kernel's numbers, and a hash of the rest. If two unlike kernels had one hash, each would still be right.
class Outline : Fields {
 public:
  struct Number {
    enum Kind : uint8_t { kScalar, kOffset, kExtent, kSpan };
    Kind kind;
    Expr value;
    std::function<void(const Expr&)> replace;
  };

  // The extents of loops and the boundaries of tests are numbers only `with_sizes`.
  Outline(Launch& launch, bool with_sizes) : is_cuda_(launch.program.device.is_cuda()), with_sizes_(with_sizes) {
    add(is_cuda_);
    if (launch.instance == nullptr) {
      on_program(launch.program);
      return;
    }
    Instance& instance = *launch.instance;
    add(typeid(instance).hash_code());
    instance.fields(*this);
  }

  size_t hash = 0;
  std::vector<Number> numbers;

 private:
  void add(size_t part) { hash = (hash ^ part) * 0x9E3779B97F4A7C15 + (hash >> 31); }

  void on_constant(std::string_view text) override { add(std::hash<std::string_view>()(text)); }

  void on_size(Expr& size) override {
    if (&size != window_offset_) add(size.hash());
  }

  void on_window(Window& window) override {
    window_offset_ = &window.offset;
    add_offset(window.offset, is_cuda_);
  }

  // Gives the rest of the index. On a GPU, only accesses that are aligned alike may share their code.
  Expr add_offset(Expr& index, bool is_aligned) {
    Expr offset = offset_in(index);
    if (is_aligned) add(static_cast<size_t>(std::gcd(content(offset), kWidestUnit)));
    numbers.push_back(
        {Number::kOffset, offset, [&index, offset](const Expr& lifted) { index = index - offset + lifted; }});
    return index - offset;
  }

  // Says whether it is a number. Indices that divide the variable depend on the extent's factors.
  bool add_extent(Program& program, Expr& extent, const char* variable) {
    bool is_plain = with_sizes_ && extent.is_constant() && extent.value() > 1 && program.folded_rows == 1 &&
                    program.run == 0 && !program.has(Instruction::kRange) &&
                    loops::periods_of(program, variable).empty();
    add(is_plain ? 0 : extent.hash());
    if (!is_plain) return false;
    numbers.push_back({Number::kExtent, extent, [&program, &extent, variable](const Expr& lifted) {
                         for (Instruction& instruction : program.instructions) {
                           instruction.index = substitute(instruction.index, loops::axis(variable, extent),
                                                          loops::axis(variable, lifted));
                         }
                         extent = lifted;
                       }});
    return true;
  }

  void on_program(Program& program) override {
    bool has_any_kept = add_extent(program, program.kept, loops::kKeptAxis);
    bool has_any_reduced = add_extent(program, program.reduced, loops::kReducedAxis);
    auto without_extents = [&](Expr index) {
      if (has_any_kept) index = substitute(index, loops::axis(loops::kKeptAxis, program.kept), kept_);
      return has_any_reduced ? substitute(index, loops::axis(loops::kReducedAxis, program.reduced), reduced_) : index;
    };
    add(program.rows_are_contiguous);
    add(program.scans_backward);
    for (loops::Buffer& buffer : program.buffers) {
      for (bool flag : {buffer.is_result, buffer.is_small, buffer.is_in_place}) add(flag);
      numbers.push_back({Number::kSpan, buffer.span, [&buffer](const Expr& /*lifted*/) { buffer.span = 0; }});
    }
    std::vector<bool> is_telling = find_telling_constants(program);
    for (size_t id = 0; id < is_telling.size(); ++id) {
      Instruction& instruction = program.instructions[id];
      for (int part :
           {int{instruction.kind}, static_cast<int>(instruction.dtype), instruction.buffer, instruction.mask})
        add(static_cast<size_t>(part));
      for (int operand : instruction.operands) add(static_cast<size_t>(operand));
      add(std::hash<const void*>()(instruction.op));
      if (instruction.kind == Instruction::kConstant && instruction.dtype != DType::kBool && !is_telling[id]) {
        numbers.push_back({Number::kScalar, instruction.number, [&instruction](const Expr& lifted) {
                             instruction = {.kind = Instruction::kScalar, .dtype = instruction.dtype, .index = lifted};
                           }});
        continue;
      }
      add(static_cast<size_t>(instruction.number));
      bool has_offset = instruction.is_access() || instruction.kind == Instruction::kIndex ||
                        (instruction.kind == Instruction::kTest && with_sizes_);
      Expr rest = has_offset ? add_offset(instruction.index, is_cuda_ && instruction.is_access()) : instruction.index;
      add(without_extents(rest).hash());
    }
  }

  bool is_cuda_, with_sizes_;
  const Expr* window_offset_ = nullptr;
  Expr kept_ = Expr::variable(loops::kKeptAxis, {0, kUnbounded}),
       reduced_ = Expr::variable(loops::kReducedAxis, {0, kUnbounded});
};

// The kernels that have one outline.
class LookAlikes {
 public:
  void join(const Outline& outline) {
    if (variants_.empty()) {
      for (const Outline::Number& number : outline.numbers) first_.push_back(number.value);
      units_.resize(first_.size());
    }
    if (first_.size() != outline.numbers.size()) return;
    for (size_t position = 0; position < first_.size(); ++position) {
      const Outline::Number& number = outline.numbers[position];
      const Expr& first = first_[position];
      if (number.value == first) continue;
      int64_t& unit = units_[position];
      unit = number.kind == Outline::Number::kScalar
                 ? 1
                 : std::gcd(std::gcd(unit, kWidestUnit),
                            std::gcd(content(number.value - first), content(first - first.constant_part())));
    }
    if (variants_.size() <= kMostLargeVariants) variants_.insert(variant_of(outline));
  }

  size_t count_variants() const { return variants_.size(); }

  // Only the numbers in which its members differ are lifted.
  void generalize(const Outline& outline, size_t buffers, LiftedNumbers& lifted) const {
    auto differing = static_cast<size_t>(std::ranges::count_if(units_, [](int64_t unit) { return unit != 0; }));
    if (first_.size() != outline.numbers.size() || buffers + differing > kMostArguments) return;
    for (size_t position = 0; position < units_.size(); ++position) {
      const auto& [kind, value, replace] = outline.numbers[position];
      int64_t unit = units_[position];
      if (unit == 0) continue;
      if (kind == Outline::Number::kSpan) {
        replace(0);
      } else if (kind == Outline::Number::kScalar) {
        replace(lifted.lift(value, kAnyValue));
      } else {
        Range range = kind == Outline::Number::kExtent ? Range{0, kUnbounded} : kAnyValue;
        Expr remainder = floor_mod(value.constant_part(), unit);
        replace(lifted.lift(floor_div(value - remainder, unit), range) * unit + remainder);
      }
    }
  }

 private:
  static size_t variant_of(const Outline& outline) {
    size_t hash = 0;
    for (const Outline::Number& number : outline.numbers)
      hash = hash * 0x9E3779B97F4A7C15 + number.value.hash() + (hash >> 31);
    return hash;
  }

  std::vector<Expr> first_;
  std::vector<int64_t> units_;  // What divides the differences in each number. 0 if there are none.
  std::set<size_t> variants_;
};

class Generalizer {
 public:
  explicit Generalizer(Launches& launches) : launches_(launches), lifted_(launches.size()) {
    for (size_t position = 0; position < launches.size(); ++position) {
      if (launches[position].op == nullptr && launches[position].program.kept != 0) pending_.push_back(position);
    }
  }

  std::vector<LiftedNumbers> run(EarlierTraces earlier) {
    among_themselves(true);
    among_themselves(false);
    if (earlier == EarlierTraces::kCounted) with_earlier_traces();
    return std::move(lifted_);
  }

 private:
  void among_themselves(bool with_sizes) {
    if (pending_.size() <= kMostVariants) return;
    std::unordered_map<size_t, LookAlikes> families;
    std::vector<Outline> outlines;
    outlines.reserve(pending_.size());
    for (size_t position : pending_) {
      const Outline& outline = outlines.emplace_back(launches_[position], with_sizes && launches_[position].is_loops());
      families[outline.hash].join(outline);
    }
    std::vector<size_t> left;
    for (size_t next = 0; next < pending_.size(); ++next) {
      const Program& program = launches_[pending_[next]].program;
      bool is_large = with_sizes && guess(program.kept) * guess(program.reduced) >= kLeastLargeElements;
      const LookAlikes& family = families[outlines[next].hash];
      if (family.count_variants() > (is_large ? kMostLargeVariants : kMostVariants)) {
        family.generalize(outlines[next], program.buffers.size(), lifted_[pending_[next]]);
      } else {
        left.push_back(pending_[next]);
      }
    }
    pending_ = std::move(left);
  }

  // As for a loop that reads a value in each turn, and so has a trace for each.
  void with_earlier_traces() {
    static ForkSafeMutex mutex;
    static std::unordered_map<size_t, LookAlikes> families;
    for (size_t position : pending_) {
      Outline outline(launches_[position], false);
      std::scoped_lock lock(mutex);
      LookAlikes& family = families[outline.hash];
      family.join(outline);
      if (family.count_variants() > kMostVariants)
        family.generalize(outline, launches_[position].program.buffers.size(), lifted_[position]);
    }
  }

  Launches& launches_;
  std::vector<LiftedNumbers> lifted_;
  std::vector<size_t> pending_;  // The kernels that are still as they were.
};

}  // namespace

Expr LiftedNumbers::lift(const Expr& value, Range range) {
  values_.push_back(value);
  return Expr::symbol(kFirstPlaceholder + static_cast<int>(values_.size()) - 1, range, 0);
}

Expr LiftedNumbers::restore(const Expr& parameter) const {
  auto value_of = [&](const Expr& symbol) {
    int index = symbol_index(symbol);
    return index >= kFirstPlaceholder ? values_[index - kFirstPlaceholder] : symbol;
  };
  if (values_.empty()) return parameter;
  // The bits of a float are too large for arithmetic.
  return symbol_index(parameter) >= 0 ? value_of(parameter) : substitute(parameter, value_of);
}

std::vector<LiftedNumbers> generalize_look_alikes(Launches& launches, EarlierTraces earlier) {
  return Generalizer(launches).run(earlier);
}

}  // namespace fulmen::fusion
