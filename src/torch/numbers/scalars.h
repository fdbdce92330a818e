#pragma once

#include "torch/numbers/number_guards.h"

namespace fulmen::torch {

// The symbolic numbers of one tracing: where each comes from, and the guards that find them again.
class Scalars {
 public:
  // Until it is destroyed, the thread's questions about symbols come here.
  explicit Scalars(std::function<SourceLine()> current_line);
  Scalars(const Scalars&) = delete;
  Scalars& operator=(const Scalars&) = delete;
  ~Scalars();

  // Null outside a tracing, and in the passes that follow it.
  static Scalars* current();

  Assumptions assumptions;
  std::function<void()> on_decision;  // Called as a condition is added. It must not throw.

  Expr new_size(int64_t value, Range range, std::string origin);
  void read_tensor(Slot slot, const TensorType& type, int first_new, bool is_exact, std::string subject);
  Arg read_number(Slot slot, int64_t value, bool is_float, std::string subject);

  // Has each call apply a pure function to numbers. Gives nothing if the result is not a bool, an int or a float.
  std::optional<Arg> compute(nb::handle function, const std::vector<Arg>& operands);

  NumberGuards take_guards();

  const NumberGuards::Origins& origins() const { return *origins_; }
  bool is_programs_number(int symbol) const;  // It was read or computed, and is no size or stride of a tensor.

 private:
  Arg new_number(int64_t value, bool is_float, std::string origin);
  void add(NumberGuards::Action action, std::string subject = {});

  std::function<SourceLine()> current_line_;
  Assumptions::Scope scope_{&assumptions};
  Scalars* outer_;
  std::shared_ptr<NumberGuards::Origins> origins_ = std::make_shared<NumberGuards::Origins>();
  NumberGuards guards_{origins_};
  std::unordered_multimap<size_t, NumberGuards::Compute> computed_;
};

bool has_symbols();  // On this thread.

// Whether a number can be a symbol's first value.
bool can_be_symbolic(nb::handle number);

// Without the symbols that are known to equal something else.
Arg simplified(const Arg& number);

// The plain Python number, with a guard that later calls have the same.
nb::object pin(const Arg& number);
void pin_sizes(const TensorType& type);  // And strides.

// A pure Python function of numbers. It is applied on every call if that is possible; otherwise they are pinned.
Arg compute(nb::handle function, const std::vector<Arg>& operands, nb::object* other_result = nullptr);

// The function of this name in Python's `operator` module. Integer arithmetic gives expressions.
Arg operate(const char* name, const std::vector<Arg>& operands, nb::object* other_result = nullptr);

}  // namespace fulmen::torch
