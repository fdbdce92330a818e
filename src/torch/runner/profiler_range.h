#pragma once

#include "ir/op.h"
#include "torch/api.h"

namespace fulmen::torch {

// Whether `torch.profiler` or `emit_nvtx` is recording.
bool is_profiling();

// A context manager that shows a kernel there, under the names of the program's operations that it computes.
// A product that goes straight to cuBLASLt is shown under its op's name.
nb::object profiler_range(const Op& launched);

// Keeps open the `record_function` ranges that the op being run was recorded in. A kernel is in those of all its ops.
class UsersRanges {
 public:
  UsersRanges() = default;
  UsersRanges(const UsersRanges&) = delete;
  UsersRanges& operator=(const UsersRanges&) = delete;
  ~UsersRanges() { close_from(0); }

  void move_to(const Op& op);

 private:
  void close_from(size_t depth);

  std::vector<std::pair<const ProfiledBlock*, std::unique_ptr<Entered>>> open_;  // Outermost first.
};

}  // namespace fulmen::torch
