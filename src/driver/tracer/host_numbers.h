#pragma once

#include "ir/trace.h"

namespace fulmen::driver {

// Follows the CPU tensors of one float through a segment, as numbers that its prologue computes. An optimizer counts
// its steps in such tensors and reads each one back, which would otherwise cut the trace for every parameter.
class HostNumbers {
 public:
  // Gives the number in an input of the segment as it starts, and nothing for other values.
  using ReadInput = std::function<std::optional<Arg>(const Value&)>;

  // What the value holds after the trace's ops, which only ever grow in number.
  std::optional<Arg> number_in(const Value& value, const Trace& trace, const ReadInput& read);

 private:
  void follow(const Op& op, const ReadInput& read);
  std::optional<Arg> result_of(const Op& op, const ReadInput& read);
  std::optional<Arg> lookup(const Arg& operand, const ReadInput& read);

  ValueMap<std::optional<Arg>> numbers_;
  ValueMap<Value> roots_;  // Of views.
  size_t followed_ = 0;
};

}  // namespace fulmen::driver
