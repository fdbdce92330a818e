#pragma once

#include <map>

#include "runtime/kernels/cuda_streams.h"
#include "torch/runner/draws.h"

namespace fulmen::torch {

// What the CUDA graphs of one callable share. None keeps anything in its memory between replays, so one pool serves
// all.
struct GraphPool {
  enum class Use : uint8_t { kNever, kWhereLaunchesDominate, kAlways };
  Use use = Use::kNever;

  struct OnDevice {
    explicit OnDevice(int device);
    nb::object memory;  // `fulmen._pytorch.cuda_graphs.GraphPool`.
    kernels::Turns turns;
  };
  std::map<int, OnDevice> devices;
  bool is_busy = false;  // With another thread's capture or replay.
  size_t captures = 0, replays = 0;

  OnDevice& on(Device device) { return devices.try_emplace(device.index, device.index).first->second; }
};

// The CUDA graph of a plan, or the graphs between its draws. Inputs are read where they were at capture, or copied in;
// results are always copied out.
class CapturedPlan {
 public:
  enum class Access : uint8_t { kNone, kInPlace, kCopied };

  // Runs nothing. Throws Declined for results that cannot be handed out again.
  // With `drawn`, the draws stay outside the graphs. Without, they need this thread to be the only one.
  CapturedPlan(const PlanRunner& runner, const Tensors& inputs, const Numbers& numbers,
               const std::vector<Access>& access, const DrawnTypes& drawn, Device device, GraphPool& pool);

  // `addresses` are those of inputs that have the layouts of the captured ones.
  bool accepts(const std::vector<void*>& addresses) const;
  Tensors replay(const PlanRunner& runner, const Tensors& inputs, const Numbers& numbers,
                 const std::vector<void*>& addresses, GraphPool& pool) const;

 private:
  struct Input {
    size_t index;
    ByteRange memory;
  };
  struct Output {
    enum Kind : uint8_t { kCopy, kInput, kViewOfInput, kEarlierOutput, kConstant };
    Kind kind;
    size_t index = 0;   // Of that input or output.
    nb::object object;  // The constant, or the view's offset.
    std::optional<TensorSpec> spec;
    ByteRange memory;
  };

  Output describe_output(const Tensors& outputs, size_t index, const Tensors& inputs, bool is_random) const;

  Device device_;
  bool has_generator_ = false;
  nb::object capture_;                // It holds the memory.
  std::vector<nb::object> launches_;  // One more than there are draws.
  std::vector<Draw> draws_;
  std::vector<Input> fixed_, copied_;
  std::vector<int> written_;
  std::vector<Output> outputs_;
};

}  // namespace fulmen::torch
