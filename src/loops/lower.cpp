#include "loops/lower.h"

#include <algorithm>
#include <deque>
#include <optional>

#include "base/error.h"
#include "loops/domain.h"
#include "loops/guess.h"
#include "loops/in_place.h"
#include "loops/pieces.h"
#include "loops/program_builder.h"
#include "loops/scatters.h"
#include "ops/accumulation.h"
#include "ops/tensor.h"
#include "symbolic/bounds.h"
#include "symbolic/limits.h"
#include "symbolic/polynomial.h"

namespace fulmen::loops {
namespace {

// Merging stops here, to bound compile time and register use.
constexpr size_t kMaxMergedInstructions = 400;
constexpr size_t kMaxMergedBuffers = 48;
constexpr int64_t kMaxMergedCostlyOps = 24;  // Each takes as long to compile as dozens of others.

// Each reshape of a permuted tensor repeats the index so far in every dimension, so a chain of them needs a limit.
constexpr size_t kMaxIndexLength = 96;
constexpr int64_t kMaxIndexMagnitude = int64_t{1} << 48;

// A kernel that folds rows keeps an accumulator for every column.
constexpr int64_t kMaxFoldedColumns = 8192;
constexpr int kMaxFolds = 4;

int dim_of(const Arg& arg) { return static_cast<int>(arg.integer()); }

const OpInfo* combining(const OpInfo& reduction, DType dtype) {
  return dtype == DType::kBool && &reduction == &prims::kSum ? &prims::kAmax : &reduction;
}

Expr offset_of(const Value& value, const Index& index) {
  Expr offset = 0;
  for (int dim = 0; dim < value.rank(); ++dim) {
    if (value.size(dim) != 1) offset = offset + index[dim] * value.strides()[dim];
  }
  return offset;
}

bool is_tangled(const Index& index) {
  size_t length = 0;
  for (const Expr& position : index) {
    if (!has_symbols(position) && magnitude(position) > kMaxIndexMagnitude) return true;
    length += length_of(position);
  }
  return length > kMaxIndexLength;
}

Buffer buffer_for(const Node& node, bool is_result) {
  Index last;
  for (const Expr& size : node.sizes) last.push_back(size - 1);
  return {.dtype = node.value.dtype(),
          .span = node.numel == 0 ? 0 : offset_of(node.value, last) + 1,
          .is_result = is_result,
          .is_in_place = node.op != nullptr && node.op->is(kPlaced)};
}

class Lowering {
 public:
  Lowering(const Graph& graph, const std::vector<int>& members, Lowered& lowered)
      : graph_(graph), members_(members), lowered_(lowered), program_(lowered.program), builder_(program_) {}

  void run() {
    list_buffers();
    auto is_alone = [&](int member) { return needs_own_kernel(*graph_[member].op); };
    if (members_.size() > 1 && std::ranges::any_of(members_, is_alone)) refuse("one of them updates a tensor in place");
    int leader = leader_ = choose_leader();
    program_.device = graph_[leader].value.device();
    if (graph_[leader].numel == 0) {
      if (members_.size() > 1) refuse("one of them is empty");
      return;
    }
    domain_.emplace(graph_, leader);
    program_.kept = domain_->kept();
    program_.reduced = domain_->reduced();
    program_.rows_are_contiguous = domain_->rows_are_contiguous();
    for (Buffer& buffer : program_.buffers) {
      buffer.is_small = guess(buffer.span) * 8 < guess(program_.kept) * guess(program_.reduced);
    }
    if (graph_[leader].op->is(kScatterInto)) return scatter(graph_[leader]);
    for (int result : lowered_.results) {
      if (!fits(result) && !graph_.reduces(result) && !fits_pieces(result)) refuse("their shapes differ");
    }
    int buffer = static_cast<int>(lowered_.arguments.size());
    for (int result : lowered_.results) {
      if (lowered_.refusal == nullptr) store(result, buffer++);
    }
    if (program_.folded_rows > 1 && program_.has(Instruction::kScan)) refuse("they reduce in different ways");
    auto is_costly = [](const Instruction& each) { return each.op != nullptr && each.op->is_costly; };
    if (members_.size() > 1 && std::ranges::count_if(program_.instructions, is_costly) > kMaxMergedCostlyOps)
      refuse("it would be too long");
    if (program_.has(Instruction::kRange)) program_.reduced = std::max<int64_t>(longest_range_, 2);
  }

 private:
  // An index, and the instruction for each (node, mask) that has been evaluated there.
  struct Place {
    Index index;
    std::unordered_map<int64_t, int> values;
  };

  bool is_member(int node) const { return std::ranges::binary_search(members_, node); }

  // Lowering goes on with a placeholder, which is cheaper than an exception: refusals are common.
  int refuse(const char* reason) {
    if (lowered_.refusal == nullptr) lowered_.refusal = reason;
    return builder_.constant(0, DType::kI64);
  }

  void list_buffers() {
    for (int member : members_) {
      const Node& node = graph_[member];
      bool is_private = std::ranges::all_of(node.readers, [&](int reader) { return is_member(reader); });
      if (node.is_pinned || !is_private) lowered_.results.push_back(member);
    }
    list_arguments();
    for (int argument : lowered_.arguments) program_.buffers.push_back(buffer_for(graph_[argument], false));
    for (int result : lowered_.results) program_.buffers.push_back(buffer_for(graph_[result], true));
    if (members_.size() > 1 && program_.buffers.size() > kMaxMergedBuffers) refuse("it would have too many tensors");
  }

  // In order of use. The order of definition would make the first layer of a model differ from the others.
  void list_arguments() {
    std::unordered_set<int> seen;
    std::function<void(int)> visit = [&](int node) {
      if (!seen.insert(node).second) return;
      if (graph_[node].is_view()) return visit(graph_[node].root);
      if (graph_[node].is_stored() && !is_member(node)) return lowered_.arguments.push_back(node);
      for (int operand : graph_[node].operands) visit(operand);
    };
    for (int member : members_) visit(member);
  }

  int choose_leader() const {
    int leader = kNone;
    for (int member : members_) {
      if (!graph_.reduces(member)) continue;
      if (reduces_innermost(*graph_[member].op)) return member;
      if (leader == kNone) leader = member;
    }
    if (leader != kNone) return leader;
    for (int member : members_) {
      if (graph_.scans(member) || graph_[member].op->is(kReduceSegments)) return member;
    }
    return *std::ranges::max_element(lowered_.results, {}, [&](int result) { return graph_[result].likely_numel; });
  }

  bool fits(int id) const {
    if (id == leader_) return true;
    const Node& node = graph_[id];
    Expr elements = program_.kept * program_.reduced;
    if (!graph_.reduces(id)) return node.numel == program_.kept || node.numel == elements;
    return node.numel == program_.kept && graph_[node.operands[0]].numel == elements &&
           reduces_innermost(*node.op) == program_.rows_are_contiguous;
  }

  // The kPieces that a node reduces, if this kernel reads through it.
  const Node* pieces_of(int id) const {
    if (!graph_.reduces(id)) return nullptr;
    const Node& operand = graph_[graph_[id].operands[0]];
    return !operand.is_stored() && operand.op->is(kPieces) ? &operand : nullptr;
  }

  // Whether the loops are the node's elements with some padding.
  bool fits_pieces(int id) const {
    const Node* pieces = pieces_of(leader_);
    return pieces != nullptr && !graph_.reduces(id) && graph_[id].numel == graph_[pieces->operands[0]].numel;
  }

  void store(int id, int buffer) {
    const Node& node = graph_[id];
    Index index;
    int mask = kNone;
    if (fits(id)) {
      index = node.numel == program_.kept ? domain_->row_index(id) : domain_->element_index(id);
    } else if (fits_pieces(id)) {
      const Node& pieces = *pieces_of(leader_);
      mask = behind_pieces(pieces, domain_->operand_index(leader_), index);
      index = domain_->follow(graph_[pieces.operands[0]].value.type(), index, id);
    } else {
      return fold(id, buffer);
    }
    int value = evaluate(id, place(index), mask);
    builder_.add({.kind = Instruction::kStore,
                  .dtype = node.value.dtype(),
                  .operands = {value},
                  .index = node.op->is(kPlaced) ? placed_offset(node, index, mask) : offset_of(node.value, index),
                  .mask = mask,
                  .buffer = buffer});
  }

  void scatter(const Node& node) {
    if (lowered_.refusal != nullptr || program_.kept == 0 || program_.reduced == 0) {
      program_.kept = 0;
      return;
    }
    program_.buffers.back().is_small = false;
    int dim = dim_of(node.op->args[1]);
    Index index = domain_->element_index(node.operands[2]);
    Place& at = place(index);
    index[dim] = builder_.bind(evaluate(node.operands[1], at, kNone), node.sizes[dim], kNone);
    builder_.add({.kind = Instruction::kStore,
                  .dtype = node.value.dtype(),
                  .op = combining(prims::reduction_named(node.op->args[4]), node.value.dtype()),
                  .operands = {evaluate(node.operands[2], at, kNone)},
                  .index = offset_of(node.value, index),
                  .buffer = static_cast<int>(lowered_.arguments.size())});
  }

  // Where an element of a kPlaced goes in its destination.
  Expr placed_offset(const Node& node, const Index& index, int mask) {
    const Args& args = node.op->args;
    Expr offset = offset_of(Value("", {.sizes = node.sizes, .strides = args[1].shape()}), index);
    if (!args[2].is_tensor()) return offset + args[2].as<Expr>();
    int position = evaluate(node.operands[1], place({0}), mask);
    return offset + builder_.bind(position, args[3].as<Expr>(), mask) * args[4].as<Expr>();
  }

  // A column reduction over a few neighbouring rows can ride along with the row reductions.
  void fold(int id, int buffer) {
    const Node& node = graph_[id];
    Dims dims = node.op->args[1].dims();
    Expr length = ops::extent(graph_[node.operands[0]].value, dims);
    int64_t rows = length.is_constant() ? length.value() : 0;
    // The loops stop at the last row, so pieces need no padding.
    const Node* pieces = pieces_of(id);
    int source = (pieces != nullptr ? *pieces : node).operands[0];
    bool may_fold = program_.rows_are_contiguous && graph_[source].numel == program_.kept * program_.reduced &&
                    is_floating(node.value.dtype()) && program_.reduced.is_constant() &&
                    program_.reduced.value() <= kMaxFoldedColumns && rows > 1 &&
                    (pieces != nullptr || content(program_.kept) % rows == 0) &&
                    (program_.folded_rows == 1 || program_.folded_rows == rows);
    if (may_fold && std::ranges::count(program_.instructions, Instruction::kFold, &Instruction::kind) < kMaxFolds) {
      Index index = domain_->element_index(source);
      Index kept = pieces != nullptr ? index_in_pieces(*pieces->op, index) : index;
      for (auto dim = dims.rbegin(); dim != dims.rend(); ++dim) kept.erase(kept.begin() + *dim);
      Expr offset =
          floor_div(axis(kKeptAxis, program_.kept), rows) * program_.reduced + axis(kReducedAxis, program_.reduced);
      if (offset_of(node.value, kept) == offset) {
        program_.folded_rows = rows;
        builder_.add({.kind = Instruction::kFold,
                      .dtype = node.value.dtype(),
                      .op = node.op->info,
                      .operands = {evaluate(source, place(index), kNone)},
                      .index = offset,
                      .buffer = buffer});
        return;
      }
    }
    refuse("they reduce in different ways");
  }

  Place& place(const Index& index) {
    auto found = std::ranges::find(places_, index, &Place::index);
    return found != places_.end() ? *found : places_.emplace_back(Place{index, {}});
  }

  // The instruction that gives the node's element at a place. The place is within the node wherever `mask` holds.
  int evaluate(int id, Place& at, int mask) {
    auto key = [&](int under) { return (int64_t{id} << 32) + under; };
    for (int under : {kNone, mask}) {
      if (auto found = at.values.find(key(under)); found != at.values.end()) return found->second;
    }
    if (members_.size() > 1 && program_.instructions.size() > kMaxMergedInstructions) refuse("it would be too long");
    if (lowered_.refusal != nullptr) return refuse(lowered_.refusal);
    int value = evaluate_afresh(id, at, mask);
    at.values[key(mask)] = value;
    return value;
  }

  int evaluate_afresh(int id, Place& at, int mask) {
    const Node& node = graph_[id];
    if (node.numel == 0) return number(0, node.value.dtype());
    if (graph_[node.root].is_stored() && !is_member(node.root)) return load(node, at.index, mask);
    const Op& op = *node.op;
    if (op.is(Family::kView)) return view(node, at.index, mask);
    if (op.is(Family::kElementwise)) return elementwise(node, at, mask);
    if (op.is(Family::kReduction)) return reduction(id, at.index, mask);
    if (op.is(prims::kPrefixScan)) return scan(id, at, mask);
    if (op.is(kReduceSegments)) return segment(id, at.index);
    if (op.is(prims::kFull)) return number(op.args[1], node.value.dtype());
    if (op.is(prims::kIota))
      return builder_.add({.kind = Instruction::kIndex, .dtype = DType::kI64, .index = at.index[0]});
    if (op.is(prims::kCat)) return concatenation(node, at.index, mask);
    if (op.is(prims::kUpdateSlice)) return updated_slice(node, at, mask);
    if (op.is(kPlaced)) return evaluate(node.operands[0], at, mask);
    if (op.is(kPieces)) return padded(node, at.index, mask);
    FULMEN_CHECK(op.is(prims::kGather), "no lowering for ", op.info->name);
    int dim = dim_of(op.args[1]);
    const Expr& size = graph_[node.operands[0]].sizes[dim];
    Index index = at.index;
    index[dim] = builder_.bind(evaluate(node.operands[1], at, mask), size, mask);
    // A bad index is replaced by 0, which is no better if there are no elements.
    int has_elements = builder_.test(size - 1);
    if (has_elements == kNever) return number(0, node.value.dtype());
    return evaluate(node.operands[0], place(index), builder_.both(mask, has_elements));
  }

  // Sets the index into the operand of a kPieces, and gives the mask outside which there is padding.
  int behind_pieces(const Node& pieces, const Index& index, Index& source_index) {
    const Node& source = graph_[pieces.operands[0]];
    Expr position = index_behind_pieces(*pieces.op, index, source_index);
    Expr length = ops::extent(source.value, pieces.op->args[1].dims());
    return source.numel == pieces.numel ? kNone : builder_.test(length - 1 - position);
  }

  int padded(const Node& node, const Index& index, int mask) {
    Index source_index;
    int inside = behind_pieces(node, index, source_index);
    int element = evaluate(node.operands[0], place(source_index), builder_.both(mask, inside));
    if (inside == kNone) return element;
    DType dtype = node.value.dtype();
    return builder_.compute(prims::kWhere, dtype, {inside, element, number(node.op->args[4], dtype)});
  }

  int number(const Arg& value, DType dtype) {
    return builder_.convert(builder_.constant(value, math_type(dtype)), dtype);
  }

  int load(const Node& node, const Index& index, int mask) {
    auto buffer = std::ranges::find(lowered_.arguments, node.root) - lowered_.arguments.begin();
    return builder_.add({.kind = Instruction::kLoad,
                         .dtype = node.value.dtype(),
                         .index = offset_of(node.value, index) + node.offset,
                         .mask = mask,
                         .buffer = static_cast<int>(buffer)});
  }

  int view(const Node& node, const Index& index, int mask) {
    Index source = index_behind_view(node, index);
    if (nested_views_ == kMaxNestedViews || (node.op->is(prims::kReshape) && is_tangled(source))) {
      lowered_.tangled = node.root;
      return refuse("its indices would be too complex");
    }
    ++nested_views_;
    int value = evaluate(node.operands[0], place(source), mask);
    --nested_views_;
    return value;
  }

  Index index_behind_view(const Node& node, const Index& index) const {
    const Op& op = *node.op;
    const Shape& source_sizes = graph_[node.operands[0]].sizes;
    if (op.is(prims::kReshape)) return reshape_index(index, node.sizes, source_sizes);
    Index source = index;
    if (op.is(prims::kPermute)) {
      Dims dims = op.args[1].dims();
      for (size_t position = 0; position < dims.size(); ++position) source[dims[position]] = index[position];
    } else if (op.is(prims::kSlice)) {
      int dim = dim_of(op.args[1]);
      source[dim] = op.args[2].as<Expr>() + index[dim] * op.args[4].as<Expr>();
    }
    for (size_t dim = 0; dim < source.size(); ++dim) {
      if (source_sizes[dim] == 1) source[dim] = 0;
    }
    return source;
  }

  int elementwise(const Node& node, Place& at, int mask) {
    const Op& op = *node.op;
    if (op.is(prims::kCopy) || op.is(prims::kOverwrite)) return evaluate(node.operands.back(), at, mask);
    if (op.is(prims::kConvert)) return builder_.convert(evaluate(node.operands[0], at, mask), node.value.dtype());
    if (op.is(prims::kCheckIndex)) {
      return builder_.check(evaluate(node.operands[0], at, mask), {op.args[2].as<std::string>(), op.args[1].as<Expr>()},
                            mask);
    }
    DType operand_type = graph_[node.operands.back()].value.dtype();
    std::vector<int> operands;
    auto tensor = node.operands.begin();
    for (const Arg& arg : op.args.positional) {
      // A selection is not rounded again, so a number that it may select is rounded beforehand.
      operands.push_back(arg.is_tensor() ? evaluate(*tensor++, at, mask)
                                         : number(arg, op.is(prims::kWhere) ? operand_type : math_type(operand_type)));
    }
    return builder_.compute(*op.info, node.value.dtype(), std::move(operands));
  }

  int reduction(int id, const Index& index, int mask) {
    const Node& node = graph_[id];
    DType dtype = node.value.dtype();
    const OpInfo& op = *node.op->info;
    const Node& operand = graph_[node.operands[0]];
    if (operand.numel == 0) return number(prims::identity_of(op, dtype), dtype);
    if (!graph_.reduces(id))
      return evaluate(node.operands[0], place(reshape_index(index, node.sizes, operand.sizes)), mask);
    if (!fits(id)) return refuse("they reduce in different ways");
    if (offset_of(node.value, index) != offset_of(node.value, domain_->row_index(id))) {
      return refuse("a reduction is read outside its own row");
    }
    return reduce(op, dtype, {evaluate(node.operands[0], place(domain_->operand_index(id)), kNone)});
  }

  int reduce(const OpInfo& op, DType dtype, std::vector<int> operands) {
    // Threads exchange whole words. A range is one thread's, and may be empty.
    DType wide = item_size(dtype) < 4 && operands.size() == 1 ? DType::kI32 : dtype;
    operands[0] = builder_.convert(operands[0], wide);
    int total = builder_.add({.kind = Instruction::kReduce,
                              .dtype = wide,
                              .op = combining(op, dtype),
                              .operands = std::move(operands),
                              .number = make_constant(prims::identity_of(op, dtype), wide).number});
    return builder_.convert(total, dtype);
  }

  // Whether the position is the same all along the reduced axis.
  bool stays_in_row(const Expr& position) const {
    for (int id = 0; id < std::ssize(program_.instructions); ++id) {
      if (program_.instructions[id].kind == Instruction::kBind && uses(position, value_name(id))) return false;
    }
    return !uses(position, kReducedAxis);
  }

  int scan(int id, Place& at, int mask) {
    const Node& node = graph_[id];
    if (!graph_.scans(id)) return evaluate(node.operands[0], at, mask);
    int dim = dim_of(node.op->args[1]);
    bool is_in_order =
        mask == kNone && node.sizes[dim] == program_.reduced && at.index[dim] == axis(kReducedAxis, program_.reduced);
    for (int other = 0; other < node.value.rank(); ++other)
      is_in_order &= other == dim || stays_in_row(at.index[other]);
    if (!is_in_order) return refuse("a scan is read in another order than its own");
    int element = evaluate(node.operands[0], at, kNone);
    bool is_reversed = node.op->args[3].as<bool>();
    if (program_.has(Instruction::kScan) && is_reversed != program_.scans_backward)
      return refuse("they scan in opposite directions");
    program_.scans_backward = is_reversed;
    return builder_.add({.kind = Instruction::kScan,
                         .dtype = node.value.dtype(),
                         .op = &prims::reduction_named(node.op->args[2]),
                         .operands = {element}});
  }

  int segment(int id, const Index& wanted) {
    const Node& node = graph_[id];
    const Node& leader = graph_[leader_];
    const Args& args = node.op->args;
    if (!leader.op->is(kReduceSegments) || leader.sizes != node.sizes || leader.op->args[1] != args[1])
      return refuse("they reduce in different ways");
    Index index = domain_->row_index(id);
    bool reads_member = std::ranges::any_of(node.reads, [&](int read) { return is_member(read); });
    if (reads_member || offset_of(node.value, wanted) != offset_of(node.value, index))
      return refuse("a reduction is read outside its own row");
    int dim = dim_of(args[1]);
    const OpInfo& op = prims::reduction_named(args[4]);
    const Expr& size = graph_[node.operands[0]].sizes[dim];
    int has_elements = builder_.test(size - 1);
    if (has_elements == kNever) return number(prims::identity_of(op, node.value.dtype()), node.value.dtype());
    Place& row = place({index[dim]});
    int range =
        builder_.add({.kind = Instruction::kRange,
                      .dtype = DType::kI64,
                      .operands = {evaluate(node.operands[1], row, kNone), evaluate(node.operands[2], row, kNone)},
                      .number = args[5].integer()});
    longest_range_ = std::max(longest_range_, args[5].integer());
    index[dim] = builder_.bind(range, size, kNone);
    if (args[6].is_tensor())
      index[dim] = builder_.bind(evaluate(node.operands[3], place({index[dim]}), has_elements), size, has_elements);
    return reduce(op, node.value.dtype(), {evaluate(node.operands[0], place(index), has_elements), range});
  }

  // The mask for `0 <= position < length`.
  int within(const Expr& position, const Expr& length) {
    int from_start = builder_.test(position);
    return builder_.both(from_start, builder_.test(length - 1 - position));
  }

  int concatenation(const Node& node, const Index& index, int mask) {
    int dim = dim_of(node.op->args[1]);
    Index part_index = index;
    int value = kNone;
    for (int part : node.operands) {
      const Expr& length = graph_[part].sizes[dim];
      if (int inside = within(part_index[dim], length); inside != kNever) {
        int element = evaluate(part, place(part_index), builder_.both(mask, inside));
        bool is_only_choice = value == kNone || inside == kNone;
        value =
            is_only_choice ? element : builder_.compute(prims::kWhere, node.value.dtype(), {inside, element, value});
      }
      part_index[dim] = part_index[dim] - length;
    }
    return value == kNone ? number(0, node.value.dtype()) : value;
  }

  int updated_slice(const Node& node, Place& at, int mask) {
    const Args& args = node.op->args;
    int dim = dim_of(args[2]);
    int source = node.operands[1];
    if (graph_[source].numel == 0) return evaluate(node.operands[0], at, mask);
    Expr distance = at.index[dim] - args[3].as<Expr>();
    Index index = at.index;
    index[dim] = floor_div(distance, args[4].as<Expr>());
    int on_step = builder_.test(floor_mod(distance, args[4].as<Expr>()) * -1);
    int inside = builder_.both(on_step, within(index[dim], graph_[source].sizes[dim]));
    if (inside == kNever) return evaluate(node.operands[0], at, mask);
    int element = evaluate(source, place(index), builder_.both(mask, inside));
    if (inside == kNone) return element;
    return builder_.compute(prims::kWhere, node.value.dtype(), {inside, element, evaluate(node.operands[0], at, mask)});
  }

  const Graph& graph_;
  const std::vector<int>& members_;
  Lowered& lowered_;
  Program& program_;
  ProgramBuilder builder_;
  int leader_ = kNone;
  int nested_views_ = 0;
  int64_t longest_range_ = 0;
  std::optional<Domain> domain_;
  std::deque<Place> places_;
};

}  // namespace

Lowered lower(const Graph& graph, const std::vector<int>& members) {
  Lowered lowered;
  Lowering(graph, members, lowered).run();
  return lowered;
}

}  // namespace fulmen::loops
