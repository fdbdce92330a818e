#pragma once

#include "driver/compile/users_passes.h"
#include "driver/stages/stage.h"
#include "driver/tracer/doubtful_layouts.h"
#include "driver/tracer/earlier_segments.h"
#include "driver/tracer/host_numbers.h"
#include "driver/tracer/layout_copies.h"
#include "driver/tracer/symbolizer.h"
#include "driver/tracer/watched_memory.h"
#include "interpreter/capture.h"
#include "torch/recorder/recorder.h"

namespace fulmen::driver {

// Records one call's tensor operations, and cuts them into stages wherever real tensors are needed. Each stage is
// compiled and run as it ends, except those that the call has been through already.
class Segmenter : public torch::Recorder {
 public:
  Segmenter(Trace& trace, Call& call, const Backends& backends, Observations& observations, bool arguments_vary);

  // Must come before anything else.
  void attach(interpreter::Capture& capture) { capture_ = &capture; }

  // Makes a proxy that stands in for a tensor from outside, in every call of PyTorch.
  const TensorType& adopt(nb::handle tensor, Slot slot, const std::string& name, const interpreter::Origin& origin);
  nb::handle proxy_for(nb::handle tensor) const;
  nb::handle real_behind(nb::handle proxy) const;  // Of a stand-in. Null for other proxies.

  // Records a call on proxies, or makes it for real between two stages if it cannot be recorded.
  nb::object call(nb::handle function, nb::handle args, nb::handle kwargs);
  nb::object call_eagerly(nb::handle function, nb::handle args, nb::handle kwargs, EagerCall::Effects effects,
                          Symbolizer::Sizing sizing = Symbolizer::Sizing::kFromSizes);

  // For `Checkpoints`.
  const Trace& trace() const { return trace_; }
  const interpreter::Capture& capture() const { return *capture_; }
  size_t stage_index() const { return stage_index_; }
  size_t proxy_count() const { return proxy_count_; }
  size_t eager_write_count() const { return eager_write_count_; }  // To tensors from outside.
  nb::handle stand_in_of(const Value& value) const;                // Null unless it is such a tensor.
  std::vector<nb::handle> tracked_proxies_since(size_t count);     // The live ones that require a gradient.
  void drop_history(nb::handle proxy);
  size_t reveal(const Values& values);  // Opens the composites that hide them, and gives how many ops that adds.
  bool rewinds_checkpoints();
  void require_rewinding_checkpoints();

  // The ops of a function under a transform.
  struct Region {
    enum Kind : uint8_t { kReverse, kForward, kMapped };
    Kind kind;
    size_t start = 0;  // Of the ops that make its arguments, which are views.
    size_t body = 0;   // Of the function's own.
    Values arguments;
  };
  bool is_transforming() const { return !regions_.empty(); }
  size_t open_region(Region::Kind kind, const std::function<Values()>& make_arguments);  // Gives its depth.
  Trace region(size_t depth) const;
  void close_region(const std::vector<OpRef>& replacement);  // Proxies that this leaves wrong can no longer be used.

  // For appending ops with no call of PyTorch. `use` makes proxies available as their operands.
  Values use(nb::handle proxies);
  void append(const std::function<void()>& build);
  const Aliases& aliases() const { return aliases_; }
  bool requires_grad(const Value& value) const { return active_.contains(value); }
  ValueSet written_roots(const std::vector<OpRef>& ops) const;

  // For a backward pass that the program runs: see `fulmen._capture.backward`.
  bool is_leaf(nb::handle proxy);
  nb::object tensors_requiring_grad();
  nb::object find_history(nb::handle roots, nb::handle cotangents, nb::handle targets);
  nb::object record_gradients(nb::handle args);

  // For tensors that only stand for a weight: see `fulmen._pytorch.watched`.
  void watch(nb::handle proxy, bool refuses_writes) { watched_.watch(root_of(proxy), refuses_writes); }
  WatchedMemory& watched() { return watched_; }
  Value root_of(nb::handle proxy) const { return aliases_.root(value_of(proxy)); }

  // `proxy.item()` without a cut, or None.
  nb::object number_in(nb::handle proxy);

  // What eager would print as its `grad_fn`: empty for a leaf, and None if that is not known.
  nb::object grad_fn_name(nb::handle proxy);
  void defer(nb::handle function, nb::handle args);  // To the epilogue.

  // Back-end settings really change while tracing. Those that kernels read go with the segments recorded under them.
  nb::object change_setting(const std::function<nb::object()>& change);
  bool has_changed_settings() const { return original_settings_.is_valid(); }
  void restore_settings();

  bool has_written() const { return has_written_; }  // To an input of a segment.
  Symbolizer& symbolizer() { return symbolizer_; }
  torch::NumberGuards take_number_guards() { return scalars_.take_guards(); }

  // Asks the last stage for a proxy's tensor, or for the value of a symbolic number.
  Slot request(nb::handle proxy);
  Slot request_number(const Arg& number);
  StageRef finish(interpreter::Epilogue epilogue, const torch::Modes& final_modes);

  // Inference mode is only simulated while tracing.
  bool in_inference_mode;

  // The tracing was given up, but one from the start of the call knows better.
  bool should_start_again = false;

  // For each stage before the last, where the parts of its outcome went.
  std::vector<std::vector<Slot>> outcome_slots;

 private:
  static constexpr Slot kUnrealized = ~Slot{0};
  static constexpr const char* kNeedsRealTensors = "an operation inside a function transform needs real tensors";
  static constexpr const char* kLeftByException = "it catches an exception that left a function transform";

  struct Tracked {
    nb::handle proxy;
    nb::handle real;  // For a stand-in.
    Slot slot = kUnrealized;
    bool is_requested = false;  // Its slot is filled by the current segment.
    size_t depth = 0;           // How many regions were open when it was made.
    size_t number = 0;          // Counts all proxies.
  };

  Value literal(nb::handle tensor) override;
  bool allow_input_write(const Value& input, bool through_data) override;
  bool allow_rebinding(nb::handle proxy) override;
  bool allow_layout_copy(const Value& source, const Value& copy) override;
  void before_op(const torch::Operator& op, const Args& args) override;
  void before_write(const Value& root) override;
  void on_new_proxy(nb::handle proxy) override;

  void settle_layout_copies(const Value& root);
  void settle_strides(const Value& value);
  bool is_aligned(const Value& value);
  void start_again_unless(bool copies_hold);
  Values realized_values() const;

  Tracked& tracked(nb::handle proxy);
  std::vector<Tracked> untrack(const std::function<bool(const Tracked&)>& condition);
  bool is_retracing() const { return stage_index_ < call_.path.size(); }
  int64_t ask_number(const std::function<int64_t()>& question);
  bool ask(const std::function<bool()>& question) { return ask_number(question) != 0; }
  void begin_stage();
  bool overlaps(Slot slot, const Values& inputs);

  Values values_of(const std::vector<nb::object>& proxies) const;
  std::string site_of(nb::handle function) const;
  void take_inputs(nb::handle args, nb::handle kwargs);
  ValueSet visible_values() const;
  bool is_live(const Tracked& entry, const ValueSet& visible);
  std::vector<Slot> request_live_proxies();
  const EagerCall::Outcome& cut(const std::function<void(Stage&)>& add_call);
  void leave_to_lone_threads(const StageRef& stage);
  StageRef end_stage(const interpreter::Epilogue* epilogue = nullptr);
  Segment compile_segment(const std::function<UsersPasses::Context()>& describe);
  std::vector<size_t> detach_spent(Trace& acquired, Values& roots);
  Values follow_into_earlier_segments(const Values& sources, const ValueMap<nb::handle>& proxies);
  Values append_gradients(const Values& roots, const Values& cotangents, const Values& targets,
                          const ValueMap<Value>& earlier, bool keeps_graph);
  nb::object proxies_for(const EagerCall::Outcome& outcome, const std::vector<nb::object>& operands,
                         const std::string& subject, Symbolizer::Sizing sizing);

  bool follows_arguments(const Values& values, bool only_mapped) const;
  nb::object call_inside_regions(const std::vector<nb::object>& operands, bool only_reads, bool is_random,
                                 const std::function<nb::object()>& make_call);

  Trace& trace_;
  Call& call_;
  const Backends& backends_;
  interpreter::Capture* capture_ = nullptr;
  torch::Scalars scalars_;
  Symbolizer symbolizer_;
  std::vector<std::pair<Slot, Arg>> exported_numbers_;

  std::vector<Tracked> tracked_;  // In order of creation, which a second tracing repeats.
  std::unordered_map<PyObject*, size_t> positions_;
  std::unordered_map<PyObject*, nb::handle> stand_ins_;
  ValueMap<nb::handle> stand_in_values_;
  std::unordered_set<std::string> names_;
  std::vector<Region> regions_;  // The open ones, outermost first.
  size_t proxy_count_ = 0;
  size_t eager_write_count_ = 0;
  EarlierSegments earlier_;
  std::vector<OpRef> past_ops_;  // Of all the segments that have ended.
  LayoutCopies layout_copies_;
  DoubtfulLayouts doubtful_layouts_;
  WatchedMemory watched_;
  bool has_run_backward_ = false;
  bool has_written_ = false;
  size_t history_stage_ = 0;     // Of the last `find_history`,
  Values direct_sources_;        // what it reached in its own segment,
  std::optional<Trace> prefix_;  // and what it went on through in earlier ones.
  nb::object original_settings_;
  nb::object kernel_settings_;  // Null while they are the caller's.

  // Of the current stage.
  size_t stage_index_ = 0;
  ValueMap<Segment::Input> inputs_;
  Values written_;
  ValueSet versioned_;             // Those written other than through `data`.
  bool has_open_history_ = false;  // Some op's backward may still run.
  HostNumbers host_numbers_;
  Premises premises_;
  std::vector<int64_t> answers_;
  Numbers first_numbers_;
  bool is_inference_segment_;
};

}  // namespace fulmen::driver
