#include "kernels/flash_attention/masking.h"

#include <algorithm>

#include "kernels/flash_attention/element_function.h"
#include "kernels/flash_attention/stages.h"
#include "passes/simplify/dce.h"

namespace fulmen::kernels::flash {
namespace {

using ops::Attention;

constexpr double kHighestFill = -1e4;

// The parameters of a score function.
constexpr size_t kScore = 0;
constexpr size_t kHead = 2;

class Splitter {
 public:
  explicit Splitter(const Attention& a)
      : function_(a.score.value()),
        trace_(function_.function->trace),
        b_(trace_),
        made_by_(producers(function_.function->trace)) {
    for (int capture : a.differentiated) differentiated_.push_back(function_.captures[capture]);
  }

  std::optional<Masking> run() {
    Parts parts = split(trace_.outputs[0]);
    if (!parts.terms || !parts.rest) return std::nullopt;
    Masking masking{.terms = function_of(ops::convert(b_, parts.terms, DType::kF32), kScore + 1),
                    .replaces = replaces_};
    auto is_cast = [](const OpRef& op) { return op->is(prims::kConvert) || op->is(prims::kCopy); };
    Subtrace rest = function_of(parts.rest, 0);
    if (!std::ranges::all_of(rest.function->trace.ops, is_cast)) masking.rest = std::move(rest);
    return masking;
  }

 private:
  // Each is empty where it is zero.
  struct Parts {
    Value terms, rest;
  };

  // Without the first parameters, and without the captures that it does not read.
  Subtrace function_of(const Value& output, size_t first_parameter) const {
    Trace trace = trace_;
    trace.outputs = {output};
    trace = eliminate_dead_code(trace);
    size_t parameters = function_.function->parameters;
    trace.inputs.assign(trace_.inputs.begin() + static_cast<ptrdiff_t>(first_parameter),
                        trace_.inputs.begin() + static_cast<ptrdiff_t>(parameters));
    std::vector<Arg> captures;
    for (size_t capture = 0; capture < function_.captures.size(); ++capture) {
      const Value& input = trace_.inputs[parameters + capture];
      auto reads_it = [&](const OpRef& op) { return std::ranges::count(op->args.tensors(), input) != 0; };
      if (input != output && std::ranges::none_of(trace.ops, reads_it)) continue;
      trace.inputs.push_back(input);
      captures.push_back(function_.captures[capture]);
    }
    return {make_scalar_function(std::move(trace), parameters - first_parameter), std::move(captures)};
  }

  const Op* maker(const Value& x) const { return made_by_.contains(x) ? made_by_.at(x) : nullptr; }

  std::optional<double> constant(const Arg& x) const {
    if (!x.is_tensor()) return x.number();
    const Op* op = maker(x.tensor());
    if (op != nullptr && op->is(prims::kFull)) return op->args[1].number();
    bool passes =
        op != nullptr && (op->is(prims::kCopy) || op->is(prims::kConvert)) && is_floating(op->result().dtype());
    return passes ? constant(op->args[0]) : std::nullopt;
  }

  bool is_fill(const Arg& x) const { return constant(x).value_or(0) <= kHighestFill; }
  bool follows_score(const Value& x) const { return depends_on(function_of(x, 0), kScore); }

  Value sum(const Value& first, const Value& second) {
    return first && second ? b_.emit_one(prims::kAdd, {first, second}) : first ? first : second;
  }

  Parts split(const Value& x) {
    const Op* op = maker(x);
    if (op == nullptr) return {{}, x};
    if (constant(x) == 0) return {};
    if ((op->is(prims::kConvert) || op->is(prims::kCopy)) && is_floating(op->args[0].tensor().dtype())) {
      Parts parts = split(op->args[0].tensor());
      for (Value* part : {&parts.terms, &parts.rest}) *part = *part ? ops::convert(b_, *part, x.dtype()) : *part;
      return parts;
    }
    if (op->is(prims::kAdd) && op->args.tensors().size() == 2) {
      Parts first = split(op->args[0].tensor());
      Parts second = split(op->args[1].tensor());
      return {sum(first.terms, second.terms), sum(first.rest, second.rest)};
    }
    if (op->is(prims::kMaximum) && op->args[0].is_tensor() && is_fill(op->args[1])) return through(*op, 0);
    if (op->is(prims::kWhere) && !follows_score(op->args[0].tensor())) {
      if (is_fill(op->args[2])) return through(*op, 1);
      if (is_fill(op->args[1])) return through(*op, 2);
    }
    Subtrace leaf = function_of(x, 0);
    bool needs_gradient = std::ranges::find_first_of(leaf.captures, differentiated_) != leaf.captures.end();
    bool is_term = !constant(x) && !needs_gradient && !depends_on(leaf, kScore) && !depends_on(leaf, kHead);
    return is_term ? Parts{x, {}} : Parts{{}, x};
  }

  // For an op that gives either that operand or a fill.
  Parts through(const Op& op, size_t position) {
    const Arg& open = op.args[position];
    Value operand = open.is_tensor() ? open.tensor() : ops::full_like(b_, op.result(), open);
    Parts parts = constant(open) == 0 ? Parts() : split(operand);
    replaces_ |= op.is(prims::kWhere) && open.is_tensor() && follows_score(operand);
    if (op.is(prims::kMaximum) && !parts.terms) return {{}, op.result()};
    Args args = op.args;
    args.positional[position] = parts.terms ? parts.terms : ops::full_like(b_, op.result(), 0);
    return {b_.emit_one(*op.info, std::move(args)), parts.rest};
  }

  const Subtrace& function_;
  Trace trace_;
  Builder b_;
  ValueMap<const Op*> made_by_;
  std::vector<Arg> differentiated_;
  bool replaces_ = false;
};

}  // namespace

std::optional<Masking> find_masking(const Attention& a) {
  auto is_short = [](const Value& x) { return x.size(Attention::kPositions).range().high <= kTileSide; };
  if (!a.score || a.mask || (is_short(a.queries) && is_short(a.keys))) return std::nullopt;
  return Splitter(a).run();
}

}  // namespace fulmen::kernels::flash
