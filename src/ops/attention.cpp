#include "ops/attention.h"

#include <cmath>
#include <span>

#include "base/error.h"
#include "ops/backward.h"

namespace fulmen::ops {
namespace {

std::optional<Subtrace> function_in(const Arg& arg) {
  return arg.is_none() ? std::nullopt : std::optional(arg.as<Subtrace>());
}

Arg as_argument(const std::optional<Subtrace>& function) { return function ? Arg(*function) : Arg(); }

Term broadcast_element(SubtraceBuilder& f, const Value& tensor, const Values& indices) {
  Arg::List own(indices.end() - tensor.rank(), indices.end());
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.size(dim) == 1) own[dim] = 0;
  }
  return f.element(tensor, own);
}

// Where a symbolic size has since turned out to be 1, an index reads the same element as a 0 does.
bool reads_by_broadcasting(const Op& element, const Value& tensor, std::span<const Value> indices) {
  if (!element.is(kElement) || tensor.rank() > std::ssize(indices)) return false;
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    const Arg& index = element.args[1].children()[dim];
    if (tensor.size(dim) != 1 && index != Arg(indices.last(tensor.rank())[dim])) return false;
  }
  return true;
}

// The function's one capture, if its first op reads the element that broadcasts to this score.
Value broadcast_capture(const Subtrace& function) {
  const auto& [trace, parameters, source] = *function.function;
  if (function.captures.size() != 1 || !function.captures[0].is_tensor() || trace.ops.empty()) return {};
  const Value& tensor = function.captures[0].tensor();
  return reads_by_broadcasting(*trace.ops[0], tensor, std::span(trace.inputs).first(parameters).last(4)) ? tensor
                                                                                                         : Value();
}

std::vector<TensorType> result_types(const Args& args) {
  Attention a = Attention::of({.args = args});
  for (const Value& x : {a.queries, a.keys, a.values})
    require(x.rank() == 4 && x.dtype() == a.queries.dtype() && x.device() == a.queries.device());
  auto like = [](const Value& x) { return contiguous_type(x.dtype(), x.device(), x.sizes()); };
  if (a.is_backward()) {
    std::vector types = {like(a.queries), like(a.keys), like(a.values)};
    for (int capture : a.differentiated)
      types.push_back(
          contiguous_type(DType::kF32, a.queries.device(), a.score.value().captures[capture].tensor().sizes()));
    return types;
  }
  Shape sizes = a.queries.sizes();
  sizes.back() = a.values.size(Attention::kFeatures);
  std::vector types = {contiguous_type(a.queries.dtype(), a.queries.device(), sizes)};
  sizes.pop_back();
  if (a.has_split_lse()) sizes.insert(sizes.begin(), 2);
  if (a.gives_lse) types.push_back(contiguous_type(math_type(a.queries.dtype()), a.queries.device(), sizes));
  return types;
}

// As PyTorch's kernels lay it out.
TensorType gradient_type(const Value& x) {
  bool follows_operand = x.device().is_cuda() && is_dense(x.type());
  return {x.dtype(), x.device(), x.sizes(), follows_operand ? x.strides() : dense_strides(x.sizes(), {0, 2, 1, 3})};
}

// Its weight times the difference between that weight's gradient, which is 0, and the weighted mean of all.
Value sink_gradient(Builder& b, const Attention& a) {
  Term exponent = Term{b, a.sinks}.wide();
  Value planes = reshape(b, a.lse, {a.has_split_lse() ? 2 : 1, a.sinks.size(0), a.sinks.size(1), a.sinks.size(2), 1});
  for (int plane = a.has_split_lse() ? 1 : 0; plane >= 0; --plane)
    exponent.value = exponent - squeeze(b, slice(b, planes, 0, plane, 1), {0});
  return -exponent(prims::kExp) *
         (Term{b, a.output}.wide() * Term{b, a.output_gradient}.wide()).sum({Attention::kFeatures});
}

void derivative(Backward& d) {
  Builder& b = d.builder;
  Attention a = Attention::of(d.op);
  FULMEN_CHECK(a.gives_lse, "cannot differentiate ", print(d.op));
  a.output = d.result();
  a.lse = d.op.results[1];
  a.output_gradient = d.grad() ? d.grad() : full_like(b, a.output, 0);
  a.lse_gradient = d.cotangents[1];
  if (a.output.device().is_cuda() && a.output_gradient.strides()[Attention::kFeatures] != 1)
    a.output_gradient = copy(b, a.output_gradient, a.output.strides());
  std::vector<Arg> captures = a.score ? a.score->captures : std::vector<Arg>();
  for (int capture = 0; capture < std::ssize(captures); ++capture) {
    if (captures[capture].is_tensor() && d.wants(captures[capture].tensor())) a.differentiated.push_back(capture);
  }
  d.give(a.sinks, [&] { return sink_gradient(b, a); });
  Op backward = b.draft(kAttentionBackward, a.args());
  backward.attachment = d.op.attachment;
  for (const Value& x : {a.queries, a.keys, a.values}) backward.results.push_back(b.new_value(gradient_type(x)));
  std::vector<TensorType> types = result_types(backward.args);
  for (const TensorType& type : std::span(types).subspan(3)) backward.results.push_back(b.new_value(type));
  Values gradients = backward.results;
  b.append(std::move(backward));
  for (size_t i = 0; i < gradients.size(); ++i)
    d.give(i < 3 ? d[i] : captures[a.differentiated[i - 3]], [&] { return gradients[i]; });
}

}  // namespace

const OpInfo kAttention = {.module = "prims", .name = "attention", .shape = result_types, .derivative = derivative};
const OpInfo kAttentionBackward = {.module = "prims", .name = "attention_backward", .shape = result_types};

Attention Attention::of(const Op& op) {
  const Args& args = op.args;
  const Arg& dropout = args.keyword("dropout");
  const Arg& fill = args.keyword("fill");
  const Arg& kept_scale = args.keyword("kept_scale");
  const Arg& differentiated = args.keyword("differentiated");
  return {.queries = args[0].tensor(),
          .keys = args[1].tensor(),
          .values = args[2].tensor(),
          .scale = args[3].number(),
          .score = function_in(args[4]),
          .mask = function_in(args[5]),
          .dropout = dropout.is_none() ? 0 : dropout.number(),
          .spreads_nans = !args.keyword("spreads_nans").is_none(),
          .fill = fill.is_none() ? Attention().fill : fill.number(),
          .has_padding = !args.keyword("has_padding").is_none(),
          .is_written_out = !args.keyword("is_written_out").is_none(),
          .gives_nan_if_blind = !args.keyword("gives_nan_if_blind").is_none(),
          .sinks = args.keyword("sinks").tensor_or_none(),
          .kept = args.keyword("kept").tensor_or_none(),
          .kept_scale = kept_scale.is_none() ? 1 : kept_scale.number(),
          .gives_lse = !args.keyword("gives_lse").is_none(),
          .rows = args.keyword("rows").tensor_or_none(),
          .output = args[6].tensor_or_none(),
          .lse = args[7].tensor_or_none(),
          .output_gradient = args[8].tensor_or_none(),
          .lse_gradient = args[9].tensor_or_none(),
          .differentiated = differentiated.is_none() ? Dims() : differentiated.dims()};
}

Args Attention::args() const {
  Args args{queries, keys, values, scale, as_argument(score), as_argument(mask)};
  if (is_backward()) args.positional.insert(args.positional.end(), {output, lse, output_gradient, lse_gradient});
  if (dropout != 0) args.keywords.emplace_back("dropout", dropout);
  if (spreads_nans) args.keywords.emplace_back("spreads_nans", true);
  if (std::isfinite(fill)) args.keywords.emplace_back("fill", fill);
  if (has_padding) args.keywords.emplace_back("has_padding", true);
  if (is_written_out) args.keywords.emplace_back("is_written_out", true);
  if (gives_nan_if_blind) args.keywords.emplace_back("gives_nan_if_blind", true);
  if (sinks) args.keywords.emplace_back("sinks", sinks);
  if (kept) args.keywords.insert(args.keywords.end(), {{"kept", kept}, {"kept_scale", kept_scale}});
  if (!differentiated.empty()) args.keywords.emplace_back("differentiated", differentiated);
  if (gives_lse && !is_backward()) args.keywords.emplace_back("gives_lse", true);
  if (rows) args.keywords.emplace_back("rows", rows);
  return args;
}

bool Attention::is_causal() const { return mask == causal_mask() && !spreads_nans; }

double Attention::flops() const {
  auto likely = [](const Expr& size) { return static_cast<double>(size.estimate()); };
  double scores = 1;
  for (const Expr& size : score_sizes()) scores *= likely(size);
  double of_keys = likely(keys.size(kFeatures));
  double of_values = likely(values.size(kFeatures));
  return 2 * scores * (is_backward() ? 3 * of_keys + 2 * of_values : of_keys + of_values);
}

Value Attention::dense_mask() const {
  return mask && mask->function->trace.ops.size() == 1 ? broadcast_capture(*mask) : Value();
}

Value Attention::dense_bias() const {
  Value bias = score ? broadcast_capture(*score) : Value();
  if (!bias) return {};
  const Trace& trace = score->function->trace;
  auto op = trace.ops.begin();
  Value addend = (*op++)->result();
  if (op != trace.ops.end() && (*op)->is(prims::kConvert) && (*op)->args[0] == Arg(addend)) addend = (*op++)->result();
  bool only_adds = trace.ops.end() - op == 1 && (*op)->is(prims::kAdd) && (*op)->args == Args{trace.inputs[0], addend};
  return only_adds ? bias : Value();
}

Values index_parameters(SubtraceBuilder& f) {
  Values indices;
  for (const char* name : {"batch", "head", "query", "key"}) indices.push_back(f.parameter(name, DType::kI64));
  return indices;
}

const Subtrace& causal_mask() {
  static const Subtrace causal = [] {
    SubtraceBuilder f;
    Values indices = index_parameters(f);
    return f.finish(Term{f.builder, indices[2]} >= indices[3]);
  }();
  return causal;
}

Subtrace reading_mask(const Value& mask) {
  SubtraceBuilder f;
  return f.finish(broadcast_element(f, mask, index_parameters(f)));
}

Subtrace adding_bias(const Value& bias) {
  SubtraceBuilder f;
  Term score = f.parameter("score", math_type(bias.dtype()));
  return f.finish(score + broadcast_element(f, bias, index_parameters(f)).wide());
}

}  // namespace fulmen::ops
