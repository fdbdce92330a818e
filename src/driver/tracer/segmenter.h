#pragma once

#include "driver/options.h"
#include "driver/tracer/doubtful_layouts.h"
#include "driver/tracer/earlier_segments.h"
#include "driver/tracer/host_numbers.h"
#include "driver/tracer/layout_copies.h"
#include "driver/tracer/proxy_table.h"
#include "driver/tracer/stage_builder.h"
#include "driver/tracer/symbolizer.h"
#include "driver/tracer/transform_regions.h"
#include "driver/tracer/watched_memory.h"
#include "torch/recorder/recorder.h"

namespace fulmen::driver {

// Records one call's tensor operations, and cuts them into stages wherever real tensors are needed. Each stage is
// compiled and run as it ends, except those that the call has been through already.
class Segmenter : public torch::Recorder {
 public:
  Segmenter(Trace& trace, Call& call, const Options& options, Observations& observations);

  // Must come before anything else.
  void attach(interpreter::Capture& capture) { capture_ = &capture; }

  interpreter::Capture& capture() { return *capture_; }
  Trace& trace() { return trace_; }
  const std::vector<OpRef>& past_ops() const { return past_ops_; }  // Of all the segments that have ended.
  ProxyTable& proxies() { return proxies_; }
  StageBuilder& stage() { return stage_; }
  TransformRegions& regions() { return regions_; }
  EarlierSegments& earlier_segments() { return earlier_; }
  WatchedMemory& watched() { return watched_; }
  Symbolizer& symbolizer() { return symbolizer_; }
  torch::Scalars& scalars() { return scalars_; }
  const BackendSettings& settings() const { return settings_; }
  const Options& options() const { return options_; }
  const Aliases& aliases() const { return aliases_; }
  bool is_transforming() const { return regions_.depth() > 0; }

  // Makes a stand-in for a tensor from outside.
  const TensorType& adopt(nb::handle tensor, Slot slot, const std::string& name, const interpreter::Origin& origin);
  nb::handle proxy_for(nb::handle tensor) const;
  nb::object refer_to(nb::handle object);  // What a real call takes in place of any other object from outside.
  Values values_of(const std::vector<nb::object>& proxies) const;
  Value root_of(nb::handle proxy) const { return aliases_.root(value_of(proxy)); }
  nb::handle real_tensor(nb::handle proxy);    // Null until a segment has computed it.
  void track(const ProxyTable::Entry& entry);  // Again, after it was removed from the table.

  ValueSet& requiring_grad() { return active_; }
  bool requires_grad(const Value& value) const { return active_.contains(value); }
  void refresh_requires_grad(nb::handle proxy) { set_requires_grad(proxy, requires_grad(value_of(proxy))); }
  std::vector<nb::handle> tracked_proxies_since(size_t count);  // The live ones that require a gradient.
  void drop_history(nb::handle proxy);
  void note_backward(bool keeps_graph);

  bool make_leaf(nb::handle proxy);  // `proxy.requires_grad_()` without a cut, if that is possible.
  bool is_inner_leaf(nb::handle tensor) const;

  // Records a call on proxies, or makes it for real between two stages if it cannot be recorded.
  nb::object call(nb::handle function, nb::handle args, nb::handle kwargs);
  nb::object call_eagerly(nb::handle function, nb::handle args, nb::handle kwargs, EagerCall::Effects effects,
                          Symbolizer::Sizing sizing = Symbolizer::Sizing::kFromSizes);
  nb::object change_setting(const std::function<nb::object()>& setter);
  nb::object number_in(nb::handle proxy);  // `proxy.item()` without a cut, or None.

  // For appending ops with no call of PyTorch. The first two make proxies available as their operands.
  void take_inputs(nb::handle args, nb::handle kwargs = nb::dict());
  Values use(nb::handle proxies);
  void append(const std::function<void()>& build);
  size_t reveal(const Values& values);  // Opens the composites that hide them, and gives how many ops that adds.

  // Makes new values of what the segment has written to its own temporaries, so that the old ones can be read again.
  bool functionalize_temporaries();

  size_t eager_write_count() const { return eager_write_count_; }  // To tensors from outside.

  // Gives up this tracing for one that knows better, unless the flag of `Observations` was set when the stage began.
  void require_observation(bool Observations::*flag, const char* cause);
  bool has_observed(bool Observations::*flag);

  // Whether the next piece would find all that matters in the real tensors and modes.
  bool can_suspend();

  // Asks the last stage for a proxy's tensor, or for the value of a symbolic number.
  Slot request(nb::handle proxy);
  Slot request_number(const Arg& number);
  StageRef finish(interpreter::Epilogue epilogue, const torch::Modes& final_modes);

  interpreter::Reentry reentry;

  // Inference mode is only simulated while tracing, as is turning off the overrides of tensor subclasses.
  bool in_inference_mode;
  bool are_overrides_off = false;

  // The tracing was given up, and another knows better.
  bool is_outdated = false;

  // A stage that writes then throws the Ticket that another thread might draw too.
  bool may_end_at_tickets = true;

  // For each stage before the last, where the parts of its outcome went.
  std::vector<std::vector<Slot>> outcome_slots;

 private:
  Value literal(nb::handle tensor) override;
  bool allow_input_write(const Value& input, bool through_data) override;
  bool allow_rebinding(nb::handle proxy) override { return !proxies_.at(proxy).is_realized() && !is_inner_leaf(proxy); }
  bool allow_layout_copy(const Value& source, const Value& copy) override;
  bool allow_lazy_views() override { return !is_transforming(); }
  void before_op(const torch::Operator& op, const Args& args) override;
  void before_write(const Value& root) override;
  void on_new_proxy(nb::handle proxy) override;

  void require_real_leaves();
  void note_escape(const Value& value);

  void settle_layout_copies(const Value& root);
  void settle_strides(const Value& value);
  void start_again_unless(bool copies_hold);
  bool is_aligned(const Value& value);

  Values realized_values();
  ValueSet visible_values() const;
  bool is_live(const ProxyTable::Entry& entry, const ValueSet& visible);
  std::vector<Slot> request_live_proxies();
  const EagerCall::Outcome& cut(const std::function<void(Stage&)>& add_call = nullptr, bool only_reads_values = false);
  void prepare_for_lasting_writes();
  bool needs_lone_thread(const std::optional<interpreter::Epilogue>& epilogue);
  bool must_be_made_for_real(std::span<const OpRef> ops, bool follows_write);
  StageRef end_stage(std::optional<interpreter::Epilogue> epilogue = std::nullopt);

  void copy_lazy_bits(nb::handle proxy, nb::handle tensor);
  std::string site_of(nb::handle function) const;
  nb::object proxies_for(const EagerCall::Outcome& outcome, const std::vector<nb::object>& operands,
                         const std::string& subject, Symbolizer::Sizing sizing, bool reshapes);

  Trace& trace_;
  Call& call_;
  const Options& options_;
  interpreter::Capture* capture_ = nullptr;
  torch::Scalars scalars_;
  ProxyTable proxies_;
  StageBuilder stage_;
  Symbolizer symbolizer_;
  TransformRegions regions_{*this};
  BackendSettings settings_;
  EarlierSegments earlier_;
  std::vector<OpRef> past_ops_;
  HostNumbers host_numbers_;
  LayoutCopies layout_copies_;
  DoubtfulLayouts doubtful_layouts_;
  WatchedMemory watched_;
  std::map<std::string, Value> anchors_;  // Of this segment's inner leaves, by device,
  ValueSet leaf_roots_;                   // and the memory that those show.
  size_t eager_write_count_ = 0;
  bool has_written_ = false;              // To a tensor that exists outside the segment being traced.
  bool may_raise_after_writing_ = false;  // In that segment.
  bool has_run_backward_ = false;
  bool has_open_history_ = false;  // The backward of some op of this segment may still run.
};

}  // namespace fulmen::driver
