#pragma once

#include <functional>
#include <string>
#include <vector>

#include "torch/python.h"

namespace fulmen::interpreter {

// The instruction that a frame is running. A digest stands for a place in the code together with the calls that lead
// there, and is the same in every piece.
struct Site {
  uint64_t instruction = 0;
  uint64_t frame = 0;
  std::vector<uint64_t> loops;  // The instructions that advance the `for` loops around it.
  size_t stage = 0;             // In which it began.
  bool is_resumable = false;
  bool can_stop = false;  // This piece could end before it.
  bool is_call = false;
  bool makes_value = false;  // It leaves a result of its own on the stack.
  bool is_program = false;   // The user's code or a layer's `forward`, as opposed to what a library puts between those.
  bool has_loop = false;     // Anywhere in its frame's code.
  bool is_function = false;  // Neither a library's plumbing nor a comprehension.
};

// Follows what a tracing comes to depend on, and may throw Unsupported to have the instruction run for real.
class Overseer {
 public:
  virtual ~Overseer() = default;

  virtual void before_instruction(uint64_t site) = 0;
  virtual void after_instruction() = 0;
  virtual void before_cut() = 0;                                            // A stage ends, and another follows.
  virtual void before_guard(const std::function<std::string()>& path) = 0;  // On a value, an identity or a class.
  virtual void before_measuring(nb::handle sequence) = 0;  // The trace is to depend on its length. Or an iterator's.

  // Whether `min` or `max` of two symbolic numbers gives a new one. Otherwise there is a guard on which of them wins.
  virtual bool computes_extreme(nb::handle pair, bool first_wins) = 0;
};

}  // namespace fulmen::interpreter
