#include "kernels/flash_attention/stages.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>
#include <utility>

#include "kernels/choose.h"
#include "kernels/flash_attention/element_function.h"
#include "kernels/flash_attention/masking.h"
#include "kernels/flash_attention/portable.h"
#include "passes/attention/canonicalize_attention.h"
#include "symbolic/polynomial.h"

namespace fulmen::kernels::flash {

const OpInfo kBlindQueries = {.module = "prims", .name = "flash_blind_queries"};
const OpInfo kClassifyTiles = {.module = "prims", .name = "flash_classify_tiles"};
const OpInfo kOrderTasks = {.module = "prims", .name = "flash_order_tasks"};
const OpInfo kNonfiniteKeys = {.module = "prims", .name = "flash_nonfinite_keys"};
const OpInfo kPackKept = {.module = "prims", .name = "flash_pack_kept"};
const OpInfo kPortableForward = {.module = "prims", .name = "flash_portable_forward"};
const OpInfo kPortableBackward = {.module = "prims", .name = "flash_portable_backward"};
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

// A score that is lowered by the first has no weight beside one that is lowered by less than the second.
constexpr double kHidingTerms = -6e4;
constexpr double kShowingTerms = -3e4;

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
    trace.inputs.emplace_back(cat("rows", function.captures.size()), TensorType{.dtype = rows.dtype()});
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

  void open(const Op& op, bool is_portable) {
    b_.at(op);
    Attention a = Attention::of(op);
    grid_ = TileGrid::of(a);
    device_ = a.queries.device();
    totals_.clear();
    for (int capture : a.differentiated) {
      const Value& tensor = a.score.value().captures[capture].tensor();
      totals_[tensor] = ops::full(b_, tensor.sizes(), 0, DType::kF32, device_);
    }
    Functions functions = separate_mask(op, a);
    Keywords common = find_tiles(a, functions.is_scored) + scoring(a, functions);
    common =
        common + Keywords{{"queries", readable(a.queries)}, {"keys", readable(a.keys)}, {"values", readable(a.values)}};
    Values results = op.results;
    results.resize(std::min<size_t>(results.size(), 3));
    for (Value& result : std::span(results).first(a.is_backward() ? 3 : 1)) {
      if (!has_vectors(result)) result = b_.new_value(contiguous_type(result.dtype(), device_, result.sizes()));
    }
    if (!a.is_backward()) {
      write_forward(is_portable ? kPortableForward : kForward, a, common, results);
    } else if (is_portable) {
      write_portable_backward(a, common, results);
    } else {
      write_backward(a, common, results);
    }
    for (int capture : a.differentiated)
      results.push_back(once_added(totals_.at(Attention::of(op).score.value().captures[capture].tensor()), results[1]));
    for (size_t position = 0; position < results.size(); ++position) {
      if (results[position] == op.results[position]) continue;
      Op copy = b_.draft(prims::kCopy, {results[position], op.results[position].strides()});
      copy.results = {op.results[position]};
      b_.append(std::move(copy));
    }
  }

  Trace finish() { return std::move(result_); }

 private:
  struct Functions {
    std::optional<Subtrace> is_scored;  // A mask of the scores that need the op's score function.
    std::optional<Subtrace> plain;      // Serves for the others.
    bool adds_fill = false;
  };

  // Leaves a mask that only hides, and a score function for the rest.
  Functions separate_mask(const Op& op, Attention& a) {
    const auto* library = dynamic_cast<const PytorchAttention*>(settled(op)->earlier.get());
    double hiding = library != nullptr ? library->hiding_score() : -HUGE_VAL;
    std::optional<Masking> masking = find_masking(a);
    if (a.score && std::isfinite(hiding)) {
      a.score = extended(*a.score, {},
                         [&](const Term& score, const Term&) { return where(score <= hiding, -HUGE_VAL, score); });
    }
    if (masking) {
      // A query that only sees keys which are lowered so far still tells those apart.
      Value blind = blind_queries(unless(masking->terms, prims::kLe, kShowingTerms));
      a.mask = extended(masking->terms, blind, [&](const Term& terms, const Term& is_blind) {
        return ~(terms <= kHidingTerms) | (is_blind & ~(terms <= hiding));
      });
      a.spreads_nans = true;
      return {unless(masking->terms, prims::kEq, 0), masking->rest, !masking->replaces};
    }
    Functions functions{.adds_fill = a.spreads_nans};
    if (!a.mask || !std::isfinite(a.fill)) return functions;

    // A finite fill is added to every score of a query that sees no key, and so hides none. It only rounds them.
    Value blind = blind_queries(*a.mask);
    a.mask = extended(*a.mask, blind, [](const Term& sees, const Term& is_blind) { return sees | is_blind; });
    if (a.fill > kLowestHarmlessFill) return functions;
    if (!a.score)
      functions.is_scored = extended(*a.mask, blind, [](const Term&, const Term& is_blind) { return is_blind; });
    a.score = extended(a.score.value_or(unchanged_score()), blind, [&](const Term& score, const Term& is_blind) {
      return where(is_blind, score + a.fill - a.fill, score);
    });
    return functions;
  }

  Value blind_queries(const Subtrace& mask) {
    TileGrid grid = std::exchange(grid_, grid_.by_queries());
    TensorType rows = contiguous_type(DType::kBool, device_, {grid.mask_batches, grid.mask_heads, grid.queries});
    Value blind = tables(kBlindQueries, {{"mask", mask}}, {rows})[0];
    grid_ = grid;
    return blind;
  }

  // What the large kernels need to know of the mask.
  Keywords find_tiles(const Attention& a, const std::optional<Subtrace>& is_scored) {
    if (!a.mask) return {};
    Keywords mask = {{"mask", *a.mask}};
    std::vector types = {buffer(DType::kU8, grid_.mask_tiles())};
    if (keeps_words(*a.mask, a.queries)) types.push_back(buffer(DType::kI32, grid_.mask_tiles() * kTileWords));
    Values tiles = tables(kClassifyTiles, mask + Keywords{{"is_scored", as_argument(is_scored)}}, types);
    Keywords found = {{"kinds", tiles[0]}};
    if (grid_.query_tiles() * grid_.key_tiles() != 1)
      found.emplace_back("order", tables(kOrderTasks, found, {buffer(DType::kI32, grid_.tasks())})[0]);
    return found + mask + Keywords{{"words", tiles.size() > 1 ? tiles[1] : Value()}};
  }

  // The bits are square in the length, so they are kept only while a tensor that exists anyway is as large.
  bool keeps_words(const Subtrace& mask, const Value& queries) const {
    auto is_as_large = [&](const Value& x) {
      return guess(x.numel()) * item_size(x.dtype()) >= guess(grid_.mask_tiles()) * kTileWords * 4;
    };
    return is_as_large(queries) || std::ranges::any_of(Args{mask}.tensors(), is_as_large);
  }

  // And what they do to the scores.
  Keywords scoring(const Attention& a, const Functions& functions) {
    Keywords found = {{"scale", a.scale},
                      {"score", as_argument(a.score)},
                      {"plain", as_argument(functions.plain)},
                      {"adds_fill", flag(functions.adds_fill)},
                      {"has_split_lse", flag(a.has_split_lse())},
                      {"gives_nan_if_blind", flag(a.gives_nan_if_blind)},
                      {"sinks", a.sinks ? Arg(ops::reading_mask(a.sinks)) : Arg()}};
    if (!a.differentiated.empty()) found.emplace_back("differentiated", a.differentiated);
    if (a.is_backward() && a.score) found.emplace_back("derive", derivative_of(*a.score, totals_));
    if (a.is_backward() && functions.plain)
      found.emplace_back("derive_plain", derivative_of(*functions.plain, totals_));
    if (a.kept) {
      Subtrace kept = ops::reading_mask(a.kept);
      TensorType words = buffer(DType::kI32, grid_.tiles_of_heads() * kTileWords);
      found = found + Keywords{{"kept", kept},
                               {"kept_words", tables(kPackKept, {{"mask", kept}}, {words})[0]},
                               {"kept_scale", a.kept_scale}};
    }
    Arg::List copies;
    for (const TiledCapture& capture :
         a.score ? tiled_captures(*a.score, a.score_sizes()) : std::vector<TiledCapture>()) {
      Value& copy = tiled_[grid_.is_by_keys ? 1 : 0][capture.tensor];
      if (!copy) copy = capture.copy(b_, grid_.is_by_keys);
      copies.emplace_back(Arg::List{capture.tensor, capture.query_dim, capture.key_dim, copy});
    }
    return found + Keywords{{"tiled", copies.empty() ? Arg() : Arg(copies)}};
  }

  void write_forward(const OpInfo& stage, const Attention& a, Keywords common, const Values& results) {
    if (a.spreads_nans) {
      Keywords operands;
      std::ranges::copy_if(common, std::back_inserter(operands), [](const auto& keyword) {
        return keyword.first == "kinds" || keyword.first == "keys" || keyword.first == "values";
      });
      Expr tiles = grid_.batches * a.keys.size(kHeads) * grid_.key_tiles();
      common.emplace_back("nonfinite", tables(kNonfiniteKeys, operands, {buffer(DType::kU8, tiles)})[0]);
    }
    append(stage, common + Keywords{{"gives_lse", flag(a.gives_lse)}}, results);
  }

  Keywords saved(const Attention& a) {
    return {{"gradient", readable(a.output_gradient)},
            {"lse", contiguous(a.lse)},
            {"lse_gradient", a.lse_gradient ? contiguous(a.lse_gradient) : Value()}};
  }

  void write_backward(const Attention& a, const Keywords& common, const Values& results) {
    int64_t panels = panels_of(a.queries.size(kFeatures), a.values.size(kFeatures));
    Expr tiles = grid_.batches * grid_.heads * grid_.query_tiles();
    Keywords given = saved(a) + Keywords{{"panels", panels}};
    Values prepared =
        tables(kPrepare, given + Keywords{{"output", readable(a.output)}, {"has_score", flag(a.score.has_value())}},
               {buffer(DType::kF32, tiles * (2 * kTileSide)),
                buffer(DType::kF32, tiles * (kTileSide * kPanelSide * panels)), buffer(DType::kU8, tiles)});
    append(kBackward,
           common + given +
               Keywords{{"statistics", prepared[0]},
                        {"sums", prepared[1]},
                        {"nonfinite", a.spreads_nans ? prepared[2] : Value()}},
           {results[1], results[2]});
    append(kQueryGradients, {{"sums", prepared[1]}, {"after", results[1]}, {"scale", a.scale}, {"panels", panels}},
           {results[0]});
  }

  // Generated kernels do what the other stages would.
  void write_portable_backward(const Attention& a, const Keywords& common, Values& results) {
    Shape rows = {grid_.batches, grid_.heads, grid_.queries};
    Term lse{b_, a.has_split_lse() ? ops::reshape(b_, ops::slice(b_, contiguous(a.lse), 0, 0, 1), rows) : a.lse};
    Term logs = where(lse.eq(-HUGE_VAL), HUGE_VAL, a.score ? lse : lse * std::numbers::log2e);
    Term means = lse.of(
        ops::reduce(b_, prims::kSum, lse.of(a.output).wide() * lse.of(a.output_gradient).wide(), {kFeatures}, false));
    Keywords given = common + saved(a);
    if (a.spreads_nans) {
      Term is_nonfinite = lse.of(ops::reduce(b_, prims::kSum, means * 0, {kPositions}, true)).is_nan();
      Value tiles = ops::broadcast(b_, is_nonfinite, {grid_.batches, grid_.heads, grid_.query_tiles()});
      given.emplace_back("nonfinite", ops::copy(b_, tiles, contiguous_strides(tiles.sizes())));
    }
    if (a.lse_gradient) means.value = where(lse.eq(-HUGE_VAL), means, means - a.lse_gradient);
    given = given + Keywords{{"logs", contiguous(logs)}, {"means", contiguous(means)}};
    if (has_one_block_of_keys(a)) return append(kPortableBackward, given, results);
    Value sums = ops::full(b_, a.queries.sizes(), 0, DType::kF32, device_);
    append(kPortableBackward, given + Keywords{{"sums", sums}}, {results[1], results[2]});
    results[0] = (lse.of(once_added(sums, results[1])) * a.scale).to(a.queries.dtype());
  }

  // The sums to which the stage with this result has added.
  Value once_added(const Value& sums, const Value& result) {
    return b_.emit_one(prims::kAfter, {sums, Values{result}});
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
  std::array<ValueMap<Value>, 2> tiled_;  // The copies of captures, for each pass.
  ValueMap<Value> totals_;                // Of the gradients of the current op's captures.
  TileGrid grid_;
  Device device_;
};

}  // namespace

bool has_one_block_of_keys(const Attention& a) {
  return !a.mask && a.keys.size(kPositions).range().high <= kStepSide && !find_masking(a);
}

TileGrid TileGrid::by_queries() const {
  TileGrid grid = *this;
  grid.is_by_keys = false;
  grid.parts = 1;
  return grid;
}

TileGrid TileGrid::of(const Attention& a) {
  std::optional<Masking> masking = find_masking(a);
  std::optional<Subtrace> mask = masking ? masking->terms : a.mask;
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
  if (!queries) return 0;
  TileGrid grid = TileGrid::of(stage.args[0]);
  return queries.numel() * grid.keys * (grid.is_by_keys ? 5 : 2);
}

Trace open_into_stages(const Trace& trace, const Options& options) {
  auto is_settled = [](const OpRef& op) {
    return ops::is_attention(*op) && op->result().device().is_cuda() && settled(*op) != nullptr;
  };
  if (std::ranges::none_of(trace.ops, is_settled)) return trace;
  StageWriter writer(trace);
  for (const OpRef& op : trace.ops) {
    Verdict winner = is_settled(op) ? choose_alone(op, options).verdicts[0] : Verdict();
    if (winner.name == kName) {
      writer.open(*op, winner.configuration == kPortable);
    } else {
      writer.keep(op);
    }
  }
  return writer.finish();
}

}  // namespace fulmen::kernels::flash
