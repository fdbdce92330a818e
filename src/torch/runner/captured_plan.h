#pragma once

#include <map>

#include "runtime/kernels/cuda_streams.h"
#include "torch/runner/draws.h"
#include "torch/runner/loan.h"

namespace fulmen::torch {

// What the CUDA graphs of one callable share. Between replays their memory holds only the last one's loan, so one pool
// serves all.
struct GraphPool {
  enum class Use : uint8_t { kNever, kWhereLaunchesDominate, kAlways };
  Use use = Use::kNever;

  struct OnDevice {
    explicit OnDevice(int device);
    nb::object memory;  // `fulmen._pytorch.cuda_graphs.GraphPool`.
    kernels::Turns turns;
    std::weak_ptr<Loan> loan;
    std::weak_ptr<Lender> last_lender;
  };
  std::map<int, OnDevice> devices;
  bool is_busy = false;  // With another thread's capture or replay.
  size_t captures = 0, replays = 0;

  OnDevice& on(Device device) { return devices.try_emplace(device.index, device.index).first->second; }
};

// The CUDA graph of a plan, or the graphs between its draws. Inputs are read where they were at capture, copied in, or
// borrowed. Results are copied out, lent, or made by kernels that run after the graph.
class CapturedPlan {
 public:
  enum class Access : uint8_t { kNone, kInPlace, kCopied, kBorrowed };

  // Runs nothing. Throws Declined for results that cannot be handed out again.
  // With `drawn`, the draws stay outside the graphs. Without, they need this thread to be the only one.
  // The last `saved_count` results are lent. Borrowed inputs are tokens, whose lender still has its owners.
  CapturedPlan(const PlanRunner& runner, const Tensors& inputs, const Numbers& numbers,
               const std::vector<Access>& access, const DrawnTypes& drawn, size_t saved_count, Device device,
               GraphPool& pool);

  bool borrows_from(const std::shared_ptr<Lender>& lender) const { return borrowed_from_.lock() == lender; }
  bool is_stale() const { return lender_ && lender_->is_stale; }

  // `addresses` are those of inputs that have the layouts of the captured ones.
  bool accepts(const std::vector<void*>& addresses) const;

  // Lets go of the tokens among the inputs.
  Tensors replay(const PlanRunner& runner, Tensors& inputs, const Numbers& numbers, const std::vector<void*>& addresses,
                 GraphPool& pool) const;

 private:
  struct Input {
    size_t index;
    ByteRange memory;
  };
  struct Output {
    enum Kind : uint8_t { kCopy, kInput, kViewOfInput, kEarlierOutput, kConstant, kLent, kMadeAfter };
    Kind kind;
    size_t index = 0;   // Of that input, output or register, or the lender's place.
    nb::object object;  // The constant, or the view's offset.
    std::optional<TensorSpec> spec;
    ByteRange memory;
  };

  Output describe_output(const Tensors& outputs, size_t index, const Tensors& inputs, bool is_random) const;
  void lend(Tensors& outputs, size_t first, GraphPool::OnDevice& shared);
  std::vector<kernels::Transfer> prepare_inputs(Tensors& inputs, const std::vector<void*>& addresses) const;

  Device device_;
  bool has_generator_ = false;
  nb::object capture_;                // It holds the memory.
  std::vector<nb::object> launches_;  // One more than there are draws.
  std::vector<Draw> draws_;
  std::vector<Input> fixed_, copied_;
  std::vector<Input> borrowed_;  // They are copied in unless they are still there.
  std::vector<size_t> unread_;
  std::shared_ptr<Lender> lender_;
  std::weak_ptr<Lender> borrowed_from_;
  std::vector<int> written_;
  std::vector<Output> outputs_;
  std::vector<size_t> steps_after_;
  Tensors registers_after_;  // Those that these steps read. They do not own their memory.
};

}  // namespace fulmen::torch
