#pragma once

#include "ir/trace.h"

namespace fulmen::driver {

// Symbolic strides are those that eager gives at ordinary sizes. It may give others where a size is 0 or 1, or where
// a copy turns out to be a view. This follows such doubts from value to value, so that only those which the program
// can notice cost a guard.
class DoubtfulLayouts {
 public:
  // A copy that in eager is a view at some sizes.
  void add_copy(const Value& root, const TensorType& from, const TensorType& to);

  // Follows the ops of the present segment that it has not seen yet.
  void follow(const std::vector<OpRef>& ops);
  void end_segment() { followed_ = 0; }

  // Guards what the strides of `value` depend on. False if its sizes are not ordinary in this call.
  bool settle(const Value& value);

 private:
  struct Doubt {
    Shape sizes;  // They must be 2 or more.
    std::vector<std::pair<TensorType, TensorType>> copies;
    Values sources;           // Whose strides decided these.
    bool is_ordered = false;  // Eager's order of dimensions is the usual one in any case.
  };

  void follow(const Op& op);

  ValueMap<Doubt> doubts_;
  size_t followed_ = 0;
};

// Eager may swap an empty dimension with one of size 1 just inside it, even in a contiguous result. This guards that
// `type` has no such pair of symbolic sizes. False if it has one in this call.
bool rule_out_empty_swap(const TensorType& type);

// Makes constants of the sizes that are 0 or 1 in this call, so that what is computed from `type` has eager's strides.
void pin_small_sizes(const TensorType& type);
bool has_small_symbolic_size(const TensorType& type);

}  // namespace fulmen::driver
