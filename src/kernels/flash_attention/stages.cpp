#include "kernels/flash_attention/stages.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/choose.h"
#include "kernels/flash_attention/element_function.h"
#include "passes/attention/canonicalize_attention.h"
#include "symbolic/polynomial.h"

namespace fulmen::kernels::flash {

const OpInfo kBlindQueries = {.module = "prims", .name = "flash_blind_queries"};
const OpInfo kClassifyTiles = {.module = "prims", .name = "flash_classify_tiles"};
const OpInfo kOrderTasks = {.module = "prims", .name = "flash_order_tasks"};
const OpInfo kNonfiniteKeys = {.module = "prims", .name = "flash_nonfinite_keys"};
const OpInfo kForward = {.module = "prims", .name = "flash_forward"};
const OpInfo kPrepare = {.module = "prims", .name = "flash_prepare"};
const OpInfo kBackward = {.module = "prims", .name = "flash_backward"};
const OpInfo kQueryGradients = {.module = "prims", .name = "flash_query_gradients"};

namespace {

using ops::Attention;
using ops::Term;
using enum Attention::Dim;
using Keywords = std::vector<std::pair<std::string, Arg>>;

constexpr int64_t kTileWords = kTileSide * kTileSide / 32;

// Adding a higher fill rounds a score less than a half type rounds its weight.
constexpr double kLowestHarmlessFill = -1e5;

Arg as_argument(const std::optional<Subtrace>& function) { return function ? Arg(*function) : Arg(); }

Arg flag(bool is_set) { return is_set ? Arg(true) : Arg(); }

Keywords operator+(Keywords first, const Keywords& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

const Settled* settled(const Op& op) { return dynamic_cast<const Settled*>(op.attachment.get()); }

// The function whose result `finish` makes of this one's, and of the query's element in `rows` if there are any.
Subtrace extended(Subtrace function, const Value& rows, const std::function<Term(const Term&, const Term&)>& finish) {
  Trace trace = function.function->trace;
  size_t parameters = function.function->parameters;
  Builder b(trace);
  Value element;
  if (rows) {
    Arg::List indices;
    for (int dim = 0; dim < rows.rank(); ++dim)
      indices.push_back(rows.size(dim) == 1 ? Arg(0) : Arg(trace.inputs[parameters - 4 + dim]));
    trace.inputs.emplace_back(cat("c", function.captures.size()), TensorType{.dtype = rows.dtype()});
    function.captures.emplace_back(rows);
    element = b.emit_one(ops::kElement, {trace.inputs.back(), std::move(indices)});
  }
  trace.outputs = {finish({b, trace.outputs[0]}, {b, element})};
  return {make_scalar_function(std::move(trace), parameters), std::move(function.captures)};
}

Subtrace unchanged_score() {
  ops::SubtraceBuilder f;
  Term score = f.parameter("score", DType::kF32);
  ops::index_parameters(f);
  return f.finish(score);
}

// Whether the bias is not `comparison` to the number.
Subtrace unless(const Subtrace& bias, const OpInfo& comparison, double number) {
  return extended(bias, {}, [&](const Term& element, const Term&) { return ~element(comparison, number); });
}

class StageWriter {
 public:
  explicit StageWriter(const Trace& trace) : result_(trace.without_ops()), b_(result_) {}

  void keep(const OpRef& op) {
    if (op->is(Family::kView)) offsets_[op->result()] = offsets_[op->args[0].tensor()] + prims::view_offset(*op);
    b_.append(op);
  }

  void open(const Op& op) {
    b_.at(op);
    Attention a = Attention::of(op);
    grid_ = TileGrid::of(a);
    device_ = a.queries.device();
    std::optional<Subtrace> is_scored = separate_mask(op, a);
    Keywords common = find_tiles(a, is_scored);
    common = common + Keywords{{"queries", readable(a.queries)},
                               {"keys", readable(a.keys)},
                               {"values", readable(a.values)},
                               {"scale", a.scale},
                               {"score", as_argument(a.score)}};
    Values results = op.results;
    for (Value& result : results) {
      if (result.rank() == 4 && !has_vectors(result))
        result = b_.new_value(contiguous_type(result.dtype(), device_, result.sizes()));
    }
    if (a.is_backward()) {
      write_backward(a, common, results);
    } else {
      write_forward(a, common, results);
    }
    for (size_t position = 0; position < results.size(); ++position) {
      if (results[position] == op.results[position]) continue;
      Op copy = b_.draft(prims::kCopy, {results[position], op.results[position].strides()});
      copy.results = {op.results[position]};
      b_.append(std::move(copy));
    }
  }

  Trace finish() { return std::move(result_); }

 private:
  // Leaves a mask that only hides, and a score function for the rest. Gives a mask of the scores that this changes.
  std::optional<Subtrace> separate_mask(const Op& op, Attention& a) {
    const auto* library = dynamic_cast<const PytorchAttention*>(settled(op)->earlier.get());
    double hiding = library != nullptr ? library->hiding_score() : -HUGE_VAL;
    if (std::optional<Subtrace> bias = masking_bias(a)) {
      a.mask = unless(*bias, prims::kLe, hiding);
      a.spreads_nans = true;
      return unless(*bias, prims::kEq, 0);
    }
    if (a.score && std::isfinite(hiding)) {
      a.score = extended(*a.score, {},
                         [&](const Term& score, const Term&) { return where(score <= hiding, -HUGE_VAL, score); });
    }
    if (!a.mask || !std::isfinite(a.fill)) return std::nullopt;

    // A finite fill is added to every score of a query that sees no key, and so hides none. It only rounds them.
    TensorType rows = contiguous_type(DType::kBool, device_, {grid_.mask_batches, grid_.mask_heads, grid_.queries});
    Value blind = tables(kBlindQueries, {{"mask", *a.mask}}, {rows})[0];
    a.mask = extended(*a.mask, blind, [](const Term& sees, const Term& is_blind) { return sees | is_blind; });
    if (a.fill > kLowestHarmlessFill) return std::nullopt;
    std::optional<Subtrace> is_scored;
    if (!a.score) is_scored = extended(*a.mask, blind, [](const Term&, const Term& is_blind) { return is_blind; });
    a.score = extended(a.score.value_or(unchanged_score()), blind, [&](const Term& score, const Term& is_blind) {
      return where(is_blind, score + a.fill - a.fill, score);
    });
    return is_scored;
  }

  // What the two large kernels need to know of the mask.
  Keywords find_tiles(const Attention& a, const std::optional<Subtrace>& is_scored) {
    Keywords mask = {{"mask", as_argument(a.mask)}};
    std::vector types = {buffer(DType::kU8, grid_.mask_tiles())};
    if (keeps_words(a)) types.push_back(buffer(DType::kI32, grid_.mask_tiles() * kTileWords));
    Values tiles = tables(kClassifyTiles, mask + Keywords{{"is_scored", as_argument(is_scored)}}, types);
    Keywords found = {{"kinds", tiles[0]}};
    found.emplace_back("order", tables(kOrderTasks, found, {buffer(DType::kI32, grid_.tasks())})[0]);
    return found + mask + Keywords{{"words", tiles.size() > 1 ? tiles[1] : Value()}};
  }

  // The bits are square in the length, so they are kept only while a tensor that exists anyway is as large.
  bool keeps_words(const Attention& a) const {
    if (!a.mask) return false;
    auto is_as_large = [&](const Value& x) {
      return guess(x.numel()) * item_size(x.dtype()) >= guess(grid_.mask_tiles()) * kTileWords * 4;
    };
    return is_as_large(a.queries) || std::ranges::any_of(Args{*a.mask}.tensors(), is_as_large);
  }

  void write_forward(const Attention& a, Keywords common, const Values& results) {
    if (a.spreads_nans) {
      Keywords operands;
      std::ranges::copy_if(common, std::back_inserter(operands), [](const auto& keyword) {
        return keyword.first == "kinds" || keyword.first == "keys" || keyword.first == "values";
      });
      Expr tiles = grid_.batches * a.keys.size(kHeads) * grid_.key_tiles();
      common.emplace_back("nonfinite", tables(kNonfiniteKeys, operands, {buffer(DType::kU8, tiles)})[0]);
    }
    append(kForward, common + Keywords{{"gives_lse", flag(a.gives_lse)}}, results);
  }

  void write_backward(const Attention& a, const Keywords& common, const Values& results) {
    int64_t panels = panels_of(a.queries.size(kFeatures), a.values.size(kFeatures));
    Expr tiles = grid_.batches * grid_.heads * grid_.query_tiles();
    Keywords given = {{"gradient", readable(a.output_gradient)},
                      {"lse", contiguous(a.lse)},
                      {"lse_gradient", a.lse_gradient ? contiguous(a.lse_gradient) : Value()},
                      {"panels", panels}};
    Values prepared =
        tables(kPrepare, given + Keywords{{"output", readable(a.output)}, {"has_score", flag(a.score.has_value())}},
               {buffer(DType::kF32, tiles * (2 * kTileSide)),
                buffer(DType::kF32, tiles * (kTileSide * kPanelSide * panels)), buffer(DType::kU8, tiles)});
    append(kBackward,
           common + given +
               Keywords{{"derive", a.score ? Arg(derivative_of(*a.score)) : Arg()},
                        {"statistics", prepared[0]},
                        {"sums", prepared[1]},
                        {"nonfinite", a.spreads_nans ? prepared[2] : Value()}},
           {results[1], results[2]});
    append(kQueryGradients, {{"sums", prepared[1]}, {"after", results[1]}, {"scale", a.scale}, {"panels", panels}},
           {results[0]});
  }

  // Whether every eight features are one aligned vector, given that the tensor's memory is aligned.
  bool has_vectors(const Value& x) {
    auto is_whole = [](const Expr& step) { return content(step) % kVectorFeatures == 0; };
    auto steps_whole = [&](int dim) { return x.size(dim) == 1 || is_whole(x.strides()[dim]); };
    return x.strides()[kFeatures] == 1 && is_whole(offsets_[x]) && steps_whole(kBatch) && steps_whole(kHeads) &&
           steps_whole(kPositions);
  }

  Value readable(const Value& x) { return has_vectors(x) ? x : ops::copy(b_, x, contiguous_strides(x.sizes())); }
  Value contiguous(const Value& x) { return ops::with_strides(b_, x, contiguous_strides(x.sizes())); }
  TensorType buffer(DType dtype, const Expr& elements) const { return contiguous_type(dtype, device_, {elements}); }

  Op draft(const OpInfo& stage, Keywords keywords) const {
    Op op = b_.draft(stage, {grid_.argument()});
    std::erase_if(keywords, [](const auto& keyword) { return keyword.second.is_none(); });
    op.args.keywords = std::move(keywords);
    return op;
  }

  void append(const OpInfo& stage, Keywords keywords, Values results) {
    Op op = draft(stage, std::move(keywords));
    op.results = std::move(results);
    b_.append(std::move(op));
  }

  // The results of a stage, which an earlier layer may already have. But each backward pass adds to sums of its own.
  Values tables(const OpInfo& stage, Keywords keywords, const std::vector<TensorType>& types) {
    Arg::List listed;
    for (const TensorType& type : types) listed.emplace_back(Arg::List{type.sizes, type.dtype, type.device});
    keywords.emplace_back("tables", std::move(listed));
    Op op = draft(stage, std::move(keywords));
    auto earlier = std::ranges::find_if(
        shared_, [&](const OpRef& other) { return &stage != &kPrepare && other->is(stage) && other->args == op.args; });
    if (earlier != shared_.end()) return (*earlier)->results;
    for (const TensorType& type : types) op.results.push_back(b_.new_value(type));
    b_.append(shared_.emplace_back(std::make_shared<const Op>(std::move(op))));
    return shared_.back()->results;
  }

  Trace result_;
  Builder b_;
  ValueMap<Expr> offsets_;  // Of views, from the start of their memory.
  std::vector<OpRef> shared_;
  TileGrid grid_;
  Device device_;
};

}  // namespace

std::optional<Subtrace> masking_bias(const Attention& a) {
  std::optional<Subtrace> bias = a.score && !a.mask ? addend_of(*a.score) : std::nullopt;
  return bias && !depends_on(*bias, kHeads) ? bias : std::nullopt;
}

TileGrid TileGrid::of(const Attention& a) {
  std::optional<Subtrace> mask = a.mask ? a.mask : masking_bias(a);
  auto size_if_read = [&](Attention::Dim dim) {
    return mask && depends_on(*mask, dim) ? a.queries.size(dim) : Expr(1);
  };
  bool has_parts = a.is_backward() && panels_of(a.queries.size(kFeatures), a.values.size(kFeatures)) > 2;
  return {.batches = a.queries.size(kBatch),
          .heads = a.queries.size(kHeads),
          .key_heads = a.keys.size(kHeads),
          .queries = a.queries.size(kPositions),
          .keys = a.keys.size(kPositions),
          .mask_batches = size_if_read(kBatch),
          .mask_heads = size_if_read(kHeads),
          .is_by_keys = a.is_backward(),
          .parts = has_parts ? 2 : 1};
}

TileGrid TileGrid::of(const Arg& argument) {
  Shape all = argument.shape();
  return {all[0], all[1], all[2], all[3], all[4], all[5], all[6], all[7] == 1, all[8].value()};
}

Arg TileGrid::argument() const {
  return Shape{batches, heads, key_heads, queries, keys, mask_batches, mask_heads, is_by_keys ? 1 : 0, parts};
}

int64_t panels_of(const Expr& features, const Expr& value_features) {
  auto panels = static_cast<uint64_t>(divide_up(std::max(features.value(), value_features.value()), kPanelSide));
  return static_cast<int64_t>(std::bit_ceil(panels));
}

Expr multiplications(const Op& stage) {
  Value queries = stage.args.keyword("queries").tensor_or_none();
  return queries ? queries.numel() * TileGrid::of(stage.args[0]).keys * (stage.is(kBackward) ? 5 : 2) : Expr(0);
}

Trace open_into_stages(const Trace& trace, const Options& options) {
  auto is_won = [&](const OpRef& op) {
    return ops::is_attention(*op) && op->result().device().is_cuda() && settled(*op) != nullptr &&
           choose_alone(op, options).verdicts[0].name == kName;
  };
  if (std::ranges::none_of(trace.ops, is_won)) return trace;
  StageWriter writer(trace);
  for (const OpRef& op : trace.ops) {
    if (is_won(op)) {
      writer.open(*op);
    } else {
      writer.keep(op);
    }
  }
  return writer.finish();
}

}  // namespace fulmen::kernels::flash
