#include "ops/collectives.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/text.h"
#include "ops/backward.h"
#include "ops/tensor.h"

namespace fulmen::collectives {
namespace {

using Types = std::vector<TensorType>;

constexpr std::string_view kNamespace = "fulmen::";

std::map<std::string, Group>& groups() {
  static auto* const kGroups = new std::map<std::string, Group>;
  return *kGroups;
}

// Where this rank's part starts, and its length. As in `torch.chunk`, the last parts may be short or empty.
std::pair<int64_t, int64_t> own_span(const Args& args) {
  const Group& group = group_of(args);
  int64_t size = args[kSize].integer();
  int64_t chunk = (size + group.size - 1) / group.size;
  int64_t start = std::min(size, group.rank * chunk);
  return {start, std::min(chunk, size - start)};
}

Types resized(const Args& args, int64_t size) {
  const Value& x = args[kTensor].tensor();
  Shape sizes = x.sizes();
  sizes.at(args[kDim].integer()) = size;
  return {contiguous_type(x.dtype(), x.device(), sizes)};
}

Types same_type(const Args& args) {
  const Value& x = args[kTensor].tensor();
  return {contiguous_type(x.dtype(), x.device(), x.sizes())};
}

Types whole_type(const Args& args) { return resized(args, args[kSize].integer()); }
Types part_type(const Args& args) { return resized(args, own_span(args).second); }

Values unchanged(Builder& b, const Args& args) {
  const Value& x = args[kTensor].tensor();
  return {ops::copy(b, x, preserved_strides(x.type()))};
}

Values own_part(Builder& b, const Args& args) {
  auto [start, length] = own_span(args);
  return {b.emit_one(prims::kSlice, {args[kTensor], args[kDim], start, length, 1})};
}

OpInfo record(const char* name, const OpInfo* adjoint, OpInfo info) {
  info.module = "torch.ops.fulmen";
  info.name = name;
  info.target = cat(kNamespace, name);
  info.family = info.decompose ? Family::kComposite : Family::kLibrary;
  info.derivative = [adjoint](Backward& d) {
    Args args = d.op.args;
    args.positional[kTensor] = d.grad();
    d.give(d[kTensor], [&] { return d.builder.emit_one(*adjoint, args); });
  };
  return info;
}

OpInfo primitive(const char* name) { return {.module = "prims", .name = name, .effects = kExternal}; }

constexpr std::array kAll = {&kReplicated, &kAllReduce, &kAllGather, &kOwnPart, &kUnshard, &kReduceScatter};

}  // namespace

const OpInfo kReplicated = record("replicated", &kAllReduce, {.decompose = unchanged});
const OpInfo kAllReduce = record("all_reduce", &kReplicated, {.shape = same_type});
const OpInfo kAllGather = record("all_gather", &kOwnPart, {.shape = whole_type});
const OpInfo kOwnPart = record("own_part", &kAllGather, {.decompose = own_part});
const OpInfo kUnshard = record("unshard", &kReduceScatter, {.shape = whole_type});
const OpInfo kReduceScatter = record("reduce_scatter", &kUnshard, {.shape = part_type});

const OpInfo kStartAllReduce = primitive("all_reduce");
const OpInfo kStartAllGather = primitive("all_gather");
const OpInfo kStartReduceScatter = primitive("reduce_scatter");
const OpInfo kWaitForSum = primitive("wait");
const OpInfo kWaitForGather = primitive("wait");
const OpInfo kAgree = primitive("agree");

void define_group(const std::string& name, const Group& group) { groups()[name] = group; }

const Group& group_of(const Args& args) {
  auto found = groups().find(args[kGroup].as<std::string>());
  require(found != groups().end());
  return found->second;
}

const OpInfo* find(std::string_view target) {
  const auto* found = std::ranges::find(kAll, target, &OpInfo::target);
  return found == kAll.end() ? nullptr : *found;
}

bool is_collective(const Op& op) { return std::ranges::count(kAll, op.info) > 0; }

bool has_collectives(const Trace& trace) {
  return std::ranges::any_of(trace.ops, [](const OpRef& op) { return is_collective(*op); });
}

bool communicates(const Op& op) {
  return op.is(kAgree) || (op.has(kExternal) && op.info->target.starts_with(kNamespace));
}

}  // namespace fulmen::collectives
