#pragma once

#include "passes/mutation/functionalize.h"
#include "torch/recorder/recorder.h"

namespace fulmen::torch {

// Records one Python call over existing values, apart from the trace that is being built.
class ScratchRecorder : public Recorder {
 public:
  ScratchRecorder(Builder& outer, Trace& scratch);

  nb::object proxy(const Value& value, bool requires_grad = false);

  // Autograd detaches tensors to keep its own graph apart, which is no concern of a transform further out.
  void ignore_detaching();

  // Moves what was recorded into the outer trace. Gives the value of each proxy, and an empty one for None.
  Values splice(const std::vector<nb::object>& results, Views views = Views::kOpened);

 private:
  Builder& outer_;
  Trace& scratch_;
  ValueMap<nb::object> inputs_;
};

}  // namespace fulmen::torch
