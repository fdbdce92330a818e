#include "passes/layout/channels_last.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "ops/aten/registry.h"
#include "ops/convolution.h"
#include "ops/matmul.h"
#include "passes/aliases.h"

namespace fulmen {
namespace {

using ops::is_convolution;

constexpr size_t kBias = 2;

bool is_depthwise(const Op& op) {
  ops::Convolution convolution(op.args);
  return convolution.groups == convolution.x.size(1);
}

// PyTorch refuses an image without pixels, but a kernel that later takes the call's place would not.
void guard_pixels(const Op& convolution) {
  for (const Value& image : {convolution.args[0].tensor(), convolution.result()}) {
    for (int dim = 2; dim < image.rank(); ++dim) std::ignore = image.size(dim) > 0;
  }
}

// PyTorch's kernels for these keep their operand's memory format. So do those for pooling, but on CUDA the gradient of
// a padded average is then wrong.
bool keeps_memory_format(const Op& op) {
  return op.info->target == "aten::upsample_bilinear2d" || op.info->target == "aten::upsample_nearest2d";
}

int count_ops(const std::vector<OpRef>& ops, const std::function<bool(const Op&)>& test) {
  int count = 0;
  for (const OpRef& op : ops) count += test(*op) ? 1 : count_ops(op->body, test);
  return count;
}

bool is_image(const Value& x) { return x.rank() == 4 || x.rank() == 5; }

TensorType with_channels_last(TensorType type) {
  type.strides = ops::channels_last_strides(type.sizes);
  return type;
}

bool has_channels_last(const Value& x) { return is_image(x) && same_layout(x.type(), with_channels_last(x.type())); }

// (x, strides): a copy whose gradient is laid out as `x` is. Either copy is dropped where it would change nothing.
const OpInfo kRelayout = {
    .module = "prims",
    .name = "relayout",
    .family = Family::kComposite,
    .decompose = [](Builder& b, const Args& args) { return Values{ops::copy(b, args[0].tensor(), args[1].shape())}; },
    .derivative =
        [](Backward& d) {
          d.give(d[0], [&] { return ops::with_strides(d.builder, d.grad(), preserved_strides(d[0].tensor().type())); });
        }};

// Gives values *twins*, which have the same elements in another layout. An op that reads a value with a twin is made
// again on the twin if it can be. Otherwise the value itself is made, by a copy that the fuser merges into its
// producer.
class LayoutChooser {
 public:
  LayoutChooser(const Trace& trace, const ValueSet& watched, const std::function<bool(Device)>& enabled)
      : source_(trace), result_(trace.without_ops()), b_(result_), aliases_(trace), enabled_(enabled) {
    for (const Value& value : watched) watched_.insert(aliases_.root(value));
    // One convolution alone converts its operands as fast as we would. On the CPU only depthwise ones gain, but so much
    // that the others are worth keeping in their layout.
    auto gains = [&](const Op& op) {
      return is_convolution(op) && can_move(op) && (op.result().device().is_cuda() || is_depthwise(op));
    };
    // A trace that has been differentiated already would convert its tensors back for the gradients.
    moves_channels_ = count_ops(trace.ops, is_convolution) > 1 && count_ops(trace.ops, gains) > 0 &&
                      count_ops(trace.ops, ops::is_convolution_gradient) == 0;
  }

  Trace run() {
    for (const OpRef& op : source_.ops) visit(op);
    for (const Value& output : source_.outputs) restore(output);
    // These are dead code, unless a replay has to find the program's values again from the saved twins.
    for (const Value& value : twinned_) restore(value);
    return std::move(result_);
  }

 private:
  struct Twin {
    Value value;
    const Op* maker;  // Of the original.
    bool is_restored = false;
  };

  // PyTorch takes a tensor with one channel, or one pixel, to have its channels first.
  bool can_move(const Op& convolution) const {
    const Value& x = convolution.args[0].tensor();
    if (!enabled_(x.device()) || !is_image(x) || x.numel() == 0 || is_contiguous(with_channels_last(x.type())))
      return false;
    return x.device().is_cuda() ? is_half(x.dtype()) || x.dtype() == DType::kF32
                                : x.rank() == 4 && x.dtype() == DType::kF32;
  }

  const Value& current(const Value& value) const {
    auto found = twins_.find(value);
    return found == twins_.end() ? value : found->second.value;
  }

  Args on_twins(const Op& op) const {
    return op.args.with_tensors([&](const Value& x) { return current(x); });
  }

  bool reads_channels_last(const Op& op) const {
    return std::ranges::any_of(op.args.tensors(), [&](const Value& x) {
      return twins_.contains(x) && has_channels_last(current(x)) && !is_contiguous(current(x).type());
    });
  }

  void restore(const Value& value) {
    auto found = twins_.find(value);
    if (found == twins_.end() || std::exchange(found->second.is_restored, true)) return;
    if (const OpRef& view = aliases_.view_op(value)) {
      restore(view->args[0].tensor());
      return b_.append(view);
    }
    Op copy = b_.at(*found->second.maker).draft(prims::kCopy, {found->second.value, value.strides()});
    copy.results = {value};
    b_.append(std::move(copy));
  }

  void keep(const OpRef& op) {
    for (const Value& operand : op->args.tensors()) restore(operand);
    b_.append(op);
  }

  void give_twins(const Op& op, const Values& twins) {
    for (size_t i = 0; i < twins.size(); ++i) {
      const Value& value = op.results[i];
      twins_[value] = {twins[i], &op};
      twinned_.push_back(value);
      // Later gradients must pass through a watched value.
      if (is_view(op) || (!watched_.contains(value) && !same_layout(value.type(), twins[i].type()))) continue;
      restore(value);
      twins_.erase(value);
    }
  }

  void visit(const OpRef& op) {
    bool has_twins = std::ranges::any_of(op->args.tensors(), [&](const Value& x) { return twins_.contains(x); });
    if (is_convolution(*op) && enabled_(op->result().device())) return convolve(op);
    if (op->is(Family::kComposite) && !op->info->derivative && (has_twins || count_ops(op->body, is_convolution) > 0)) {
      for (const OpRef& inner : op->body) visit(inner);
      return;
    }
    if (!has_twins || op->is_effectful()) return keep(op);
    std::optional<Values> twins;
    std::vector<OpRef> made = b_.at(*op).collect([&] { twins = remake(*op); });
    if (!twins) return keep(op);
    for (const OpRef& each : made) b_.append(each);
    give_twins(*op, *twins);
  }

  std::optional<Values> remake(const Op& op) {
    Values results;
    try {
      if (op.is(prims::kReshape)) return Values{ops::reshape(b_, current(op.args[0].tensor()), op.result().sizes())};
      if (op.is(Family::kElementwise) || op.is(Family::kMovement)) return remake_primitive(op);
      if (op.is(Family::kView) || op.is(Family::kReduction)) return b_.emit(*op.info, on_twins(op));
      if (op.is(Family::kLibrary)) return remake_library_call(op);
      if (!op.info->decompose) return std::nullopt;
      bool aligns = reads_channels_last(op);
      results = b_.emit(*op.info, on_twins(op).with_tensors([&](const Value& x) {
        bool is_beside = aligns && x.sizes() == op.result().sizes() && is_image(x) && is_dense(x.type());
        return is_beside && !has_channels_last(x) ? ops::copy(b_, x, ops::channels_last_strides(x.sizes())) : x;
      }));
    } catch (const Declined&) {
      return std::nullopt;
    }
    auto is_alike = [](const Value& a, const Value& b) { return a.dtype() == b.dtype() && a.sizes() == b.sizes(); };
    return std::ranges::equal(results, op.results, is_alike) ? std::optional(results) : std::nullopt;
  }

  Values remake_primitive(const Op& op) {
    Op again = b_.draft(*op.info, on_twins(op));
    TensorType type = op.info->shape(again.args)[0];
    if (reads_channels_last(op) && is_image(op.result())) type = with_channels_last(type);
    if (op.is(prims::kCopy)) again.args.positional[1] = type.strides;
    Values results = again.results = {b_.new_value(std::move(type))};
    b_.append(std::move(again));
    return results;
  }

  std::optional<Values> remake_library_call(const Op& op) {
    if (keeps_memory_format(op) && reads_channels_last(op) && std::ranges::all_of(op.results, is_image))
      return call_again(op, on_twins(op), true);
    // A known op, such as a matmul, takes a twin that is laid out plainly.
    auto is_plain = [&](const Value& x) { return !twins_.contains(x) || is_contiguous(current(x).type()); };
    if (!std::ranges::all_of(op.args.tensors(), is_plain)) return std::nullopt;
    if (op.is(ops::kMatmul)) return b_.emit(ops::kMatmul, on_twins(op));
    if (!op.info->shape || !std::ranges::equal(op.info->shape(on_twins(op)), op.results, {}, {}, &Value::type))
      return std::nullopt;
    return call_again(op, on_twins(op), false);
  }

  Values call_again(const Op& op, Args args, bool moves_channels) {
    Op again = op;
    again.args = std::move(args);
    again.constant_results.clear();
    for (Value& result : again.results) {
      bool is_constant = std::ranges::count(op.constant_results, result) > 0;
      result = b_.new_value(moves_channels ? with_channels_last(result.type()) : result.type());
      if (is_constant) again.constant_results.push_back(result);
    }
    Values results = again.results;
    b_.append(std::move(again));
    return results;
  }

  Value relayout(const Value& x) { return b_.emit_one(kRelayout, {x, ops::channels_last_strides(x.sizes())}); }

  void convolve(const OpRef& op) {
    if (op->result().device().is_cuda()) guard_pixels(*op);
    bool moves = moves_channels_ && can_move(*op);
    Value bias = op->args[kBias].tensor_or_none();
    // cuDNN leaves the bias to a kernel of its own. PyTorch's depthwise kernel, and those of the CPU, add it
    // themselves.
    bool takes_bias = bias && bias.device().is_cuda() && is_floating(bias.dtype()) &&
                      (moves || ops::Convolution(op->args).groups == 1) &&
                      bias.sizes() == Shape{op->result().size(1)} && bias.dtype() == op->result().dtype();
    if (!moves && !takes_bias) return keep(op);
    for (size_t position = 0; !moves && position < kBias; ++position) restore(op->args[position].tensor());
    b_.at(*op);
    Args args = moves ? on_twins(*op) : op->args;
    for (size_t position = 0; moves && position < kBias; ++position)
      args.positional[position] = relayout(args[position].tensor());
    args.positional[kBias] = takes_bias || !bias ? Value() : current(bias);
    Value result = call_again(*op, std::move(args), moves)[0];
    if (moves) result = relayout(result);
    if (takes_bias) {
      Shape sizes(result.rank(), 1);
      sizes[1] = bias.size(0);
      result = ops::apply(b_, prims::kAdd, {result, ops::reshape(b_, current(bias), sizes)});
    }
    give_twins(*op, {result});
  }

  const Trace& source_;
  Trace result_;
  Builder b_;
  Aliases aliases_;
  const std::function<bool(Device)>& enabled_;
  ValueSet watched_;
  ValueMap<Twin> twins_;
  Values twinned_;
  bool moves_channels_;
};

}  // namespace

bool has_convolution(const Trace& trace) { return count_ops(trace.ops, is_convolution) > 0; }

Trace move_channels_last(const Trace& trace, const ValueSet& watched, const std::function<bool(Device)>& enabled) {
  return LayoutChooser(trace, watched, enabled).run();
}

}  // namespace fulmen
