#pragma once

#include <variant>

#include "ir/arg.h"
#include "symbolic/assumptions.h"
#include "torch/python.h"

namespace fulmen::torch {

// The part of a prologue that gives the symbols their values, and checks what a trace assumed about them.
class NumberGuards {
 public:
  struct ReadNumber {
    Slot slot;
    Arg symbol;
  };
  // Symbols from `first_new` on take their values from this tensor. Its other sizes and strides are checked.
  struct ReadTensor {
    Slot slot;
    TensorType type;
    int first_new;
    bool is_exact;  // Even the strides that place no element must match.
  };
  // `result` is a new symbol, or a constant that the function must give.
  struct Compute {
    nb::object function;
    std::vector<Arg> operands;
    Arg result;
  };
  using Action = std::variant<ReadNumber, ReadTensor, Compute, Condition>;

  // What each symbol stands for in the program. All stages of one tracing share it.
  struct Origin {
    std::string text;
    bool is_float = false;
  };
  using Origins = std::unordered_map<int, Origin>;

  NumberGuards() = default;
  explicit NumberGuards(std::shared_ptr<const Origins> origins) : origins_(std::move(origins)) {}

  void add(Action action, SourceLine line, std::string subject = {});
  void add(const std::vector<Condition>& conditions);

  bool run(const Slots& slots, Numbers& numbers, GuardFailure* failure = nullptr) const;
  std::string print() const;

  // What the first step that fails is about.
  enum class Failure : uint8_t { kNone, kInput, kEquation, kComparison };
  Failure first_failure(const Slots& slots, Numbers& numbers) const;

 private:
  struct Step {
    Action action;
    SourceLine line;
    std::string subject;  // How the program reaches what is read.
  };

  std::string claim_text(const Condition& condition) const;
  std::string values_text(const std::vector<Arg>& args, const Numbers& numbers) const;
  std::string failure_text(const Step& step, const Slots& slots, const Numbers& numbers) const;

  std::vector<Step> steps_;
  std::shared_ptr<const Origins> origins_;
};

// A number of this call as a Python int or float.
nb::object python_number(const Arg& number, const Numbers& numbers);

// What a symbol would hold for an exact int or float. Nothing for other objects, and for ints that are too large.
std::optional<int64_t> symbol_value(nb::handle number);

}  // namespace fulmen::torch
