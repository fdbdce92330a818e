#pragma once

#include "driver/compile/users_passes.h"
#include "driver/stages/call.h"
#include "driver/tracer/backend_settings.h"
#include "interpreter/capture.h"
#include "torch/numbers/scalars.h"

namespace fulmen::driver {

// Collects what the stage being traced reads, writes and assumes, and compiles it when it ends. A stage that the call
// has been through already is only *retraced*: it must come out the same, and is neither compiled nor run.
class StageBuilder {
 public:
  StageBuilder(Trace& trace, Call& call, const Backends& backends, torch::Scalars& scalars)
      : in_inference_mode(call.modes.inference), trace_(trace), call_(call), backends_(backends), scalars_(scalars) {}

  size_t index() const { return index_; }
  bool is_retracing() const { return index_ < call_.path.size(); }

  // The answer to a question about this call, or what it was when the stage was first traced.
  int64_t ask_number(const std::function<int64_t()>& question);
  bool ask(const std::function<bool()>& question) { return ask_number(question) != 0; }

  void add_input(const Value& value, Segment::Input source);
  const Segment::Input* find_input(const Value& value) const;  // Null if it is none.

  // False if the input overlaps another.
  bool add_write(const Value& input, bool through_data);
  const Values& written() const { return written_; }
  bool overlaps_written(Slot slot) { return overlaps(slot, written_); }

  void export_number(Slot slot, const Arg& number) { exported_numbers_.emplace_back(slot, number); }

  // What the tracer knows as the stage ends.
  struct Ending {
    interpreter::Capture& capture;
    const BackendSettings& settings;
    const ValueSet& requiring_grad;
    std::vector<std::pair<Slot, Value>> results;
    std::optional<interpreter::Epilogue> epilogue;  // Of the last stage.
  };
  StageRef end(Ending ending);  // Null if it was retraced.

  // Once the stage that has ended is on the call's path.
  void begin_next();

  Premises premises;
  bool in_inference_mode;

 private:
  bool overlaps(Slot slot, const Values& inputs);
  StageRef build(Ending ending, interpreter::Prologue prologue, torch::NumberGuards number_guards);
  Segment compile_segment(const Ending& ending, const std::function<UsersPasses::Context()>& describe);

  Trace& trace_;
  Call& call_;
  const Backends& backends_;
  torch::Scalars& scalars_;

  size_t index_ = 0;
  ValueMap<Segment::Input> inputs_;
  Values written_;
  ValueSet versioned_;  // Those written other than through `data`.
  std::vector<std::pair<Slot, Arg>> exported_numbers_;
  std::vector<int64_t> answers_;
  Numbers first_numbers_;
  std::vector<std::pair<size_t, int64_t>> changed_numbers_;  // Those that the previous stage did not begin with.
};

}  // namespace fulmen::driver
