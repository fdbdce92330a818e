#pragma once

#include "driver/stages/call.h"
#include "runtime/kernels/cuda_streams.h"

namespace fulmen::driver {

// Waiting for `if tensor:` leaves the GPU idle until the host has caught up. So a call goes on with the answer that
// the last few calls got, as far as it can do so harmlessly, and only then looks at the real one.
class BranchSpeculation {
 public:
  explicit BranchSpeculation(Call& call) : call_(call) {}

  // Concludes a stage whose segment has run with its usual outcome, if it has one.
  bool guess(const StageRef& stage);

  // Waits for the real outcomes. If one differs, the call's path is cut back to it and the result is false.
  bool confirm();

 private:
  struct Guess {
    size_t position;  // In the path.
    std::unique_ptr<kernels::PendingRead> read;
    uint64_t true_bits;  // Any of them makes the number true.
  };

  Call& call_;
  std::vector<Guess> open_;
};

}  // namespace fulmen::driver
