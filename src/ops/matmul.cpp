#include "ops/matmul.h"

#include <algorithm>

#include "ops/backward.h"
#include "ops/known.h"
#include "ops/tensor.h"

namespace fulmen::ops {
namespace {

// How a library call spells a matmul.
struct Spelling {
  std::vector<std::string> parameters;  // The positional ones, by their names in a kMatmul.
  std::string flag;                     // A keyword that the call implies.
};

const Spelling* spelling_of(const OpInfo& call) {
  static const auto& spellings = *new std::unordered_map<std::string, Spelling>{
      {"aten::mm", {{"a", "b"}}},
      {"aten::bmm", {{"a", "b"}}},
      {"exact_bmm", {{"a", "b"}, "exact"}},
      {"aten::addmm", {{"bias", "a", "b"}}},
      {"aten::baddbmm", {{"bias", "a", "b"}}},
      {"aten::linear", {{"a", "b", "bias"}, "transposed"}},
      {"aten::_grouped_mm", {{"a", "b", "offs", "bias", "out_dtype"}, "grouped"}},
      {"aten::_scaled_mm", {{"a", "b", "scale_a", "scale_b", "bias", "scale_result", "out_dtype", "use_fast_accum"}}},
      {"scaled_mm", {{"a", "b", "scale_a", "scale_b", "scaling", "is_gradient", "out_dtype"}, "transposed"}}};
  auto found = spellings.find(call.module == "prims" ? call.name : call.target);
  return found == spellings.end() ? nullptr : &found->second;
}

Args canonical_args(const Op& call, const Spelling& spelling) {
  static const std::vector<std::string> kPositional = {"a", "b", "bias"};
  Args args;
  args.positional.resize(kPositional.size());
  if (!spelling.flag.empty()) args.keywords.emplace_back(spelling.flag, true);
  for (size_t position = 0; position < spelling.parameters.size(); ++position) {
    const std::string& name = spelling.parameters[position];
    if (auto found = std::ranges::find(kPositional, name); found != kPositional.end()) {
      args.positional[found - kPositional.begin()] = call.args[position];
    } else if (!call.args[position].is_none()) {
      args.keywords.emplace_back(name, call.args[position]);
    }
  }
  args.keywords.insert(args.keywords.end(), call.args.keywords.begin(), call.args.keywords.end());
  return args;
}

// A known op's rule declines whatever is not ordinary.
Matmul describe(const Args& args, const Op& call) {
  auto has = [&](std::string_view keyword) { return !args.keyword(keyword).is_none(); };
  return {.a = args[0].tensor(),
          .b = args[1].tensor(),
          .bias = args[2].tensor_or_none(),
          .is_transposed = has("transposed"),
          .is_scaled = has("scale_a"),
          .is_grouped = has("grouped"),
          .is_ordinary = call.info->shape && !has("scale_a")};
}

const OpInfo kExactBmm = {
    .module = "prims", .name = "exact_bmm", .shape = [](const Args& args) { return aten("bmm").shape(args); }};

Values call_library(Builder& builder, const Args& args) {
  if (!args.keyword("exact").is_none()) return builder.emit(kExactBmm, {args[0], args[1]});
  bool is_transposed = !args.keyword("transposed").is_none();
  require(args.keywords.size() == (is_transposed ? 1 : 0));
  if (is_transposed) return builder.emit(aten("linear"), {args[0], args[1], args[2]});
  if (!args[2].is_none()) return builder.emit(aten("addmm"), {args[2], args[0], args[1]});
  return builder.emit(aten(args[1].tensor().rank() == 2 ? "mm" : "bmm"), {args[0], args[1]});
}

// That of its call, whose choice of operands and layouts decides the bits of eager's gradients.
void derivative(Backward& d) {
  const Op& call = *d.op.body[0];
  Backward beneath{d.builder, call, d.cotangents, d.wants, d.accumulate, d.pytorch_formula};
  (call.info->derivative ? call.info->derivative : d.pytorch_formula)(beneath);
}

std::vector<TensorType> gelu_types(const Args& args) {
  const Value& a = args[0].tensor();
  std::vector<TensorType> types = {contiguous_type(a.dtype(), a.device(), args[3].shape())};
  if (!args[4].is_none()) types.push_back(contiguous_type(a.dtype(), a.device(), args[4].shape()));
  return types;
}

std::vector<TensorType> sum_types(const Args& args) {
  const Value& addend = args[3].tensor();
  return {contiguous_type(addend.dtype(), addend.device(), addend.sizes())};
}

std::vector<TensorType> total_types(const Args& args) {
  Value a = args[0].tensors()[0];
  return {contiguous_type(args[3].as<DType>(), a.device(), {a.size(0), args[1].tensors()[0].size(1)})};
}

std::vector<TensorType> parts_types(const Args& args) {
  const Value& a = args[0].tensor();
  return {contiguous_type(DType::kF32, a.device(), {args[2].as<Expr>(), a.size(0), args[1].tensor().size(1)})};
}

}  // namespace

const OpInfo kMatmul = {.module = "prims", .name = "matmul", .decompose = call_library, .derivative = derivative};
const OpInfo kMmAdd = {.module = "prims", .name = "mm_add", .shape = sum_types};
const OpInfo kMmGelu = {.module = "prims", .name = "mm_gelu", .shape = gelu_types};
const OpInfo kSumOfMatmuls = {.module = "prims", .name = "sum_of_matmuls", .shape = total_types};
const OpInfo kMatmulInParts = {.module = "prims", .name = "matmul_in_parts", .shape = parts_types};

Expr Matmul::m() const { return is_batched() ? a.size(-2) : extent(a, all_dims(a.rank() - 1)); }
Value Matmul::a_matrix(Builder& builder) const { return reshape(builder, a, {m(), k()}); }
Value Matmul::b_matrix(Builder& builder) const { return is_transposed ? transpose(builder, b, 0, 1) : b; }

Value matmul(Builder& builder, const Value& a, const Value& b, const Value& bias, bool is_transposed) {
  Args args{a, b, bias};
  if (is_transposed) args.keywords.emplace_back("transposed", true);
  return builder.emit_one(kMatmul, std::move(args));
}

std::optional<Matmul> as_matmul(const Op& op) {
  return op.is(kMatmul) ? std::optional(describe(op.args, *op.body[0])) : std::nullopt;
}

std::optional<Matmul> as_plain_matmul(const Op& op) {
  std::optional<Matmul> found = as_matmul(op);
  return found && found->is_ordinary && !found->is_batched() ? found : std::nullopt;
}

std::optional<Matmul> matmul_of_call(const Op& call) {
  if (call.is(kMmAdd) || call.is(kMmGelu)) {
    Matmul found = describe(call.args, call);
    found.applies_gelu = call.is(kMmGelu);
    if (call.is(kMmAdd)) found.addend = call.args[3].tensor();
    return found;
  }
  const Spelling* spelling = spelling_of(*call.info);
  return spelling != nullptr ? std::optional(describe(canonical_args(call, *spelling), call)) : std::nullopt;
}

Expr multiplications_of(const Op& op) {
  if (op.is(kMatmulInParts)) return op.args[0].tensor().numel() * op.result().size(-1);
  if (!op.is(kSumOfMatmuls)) {
    std::optional<Matmul> matmul = matmul_of_call(op);
    return matmul ? matmul->multiplications() : 0;
  }
  Expr total = 0;
  for (const Value& left : op.args[0].tensors()) total = total + left.numel() * op.result().size(-1);
  return total;
}

OpRef matmul_over(const OpRef& call) {
  const Spelling* spelling = call->is(Family::kLibrary) ? spelling_of(*call->info) : nullptr;
  if (spelling == nullptr) return nullptr;
  Op op = *call;
  op.info = &kMatmul;
  op.args = canonical_args(*call, *spelling);
  op.body = {call};
  op.attachment = nullptr;
  return std::make_shared<const Op>(std::move(op));
}

Op call_beneath(const Op& matmul) {
  Op call = *matmul.body[0];
  call.line = matmul.line;
  call.no_grad = matmul.no_grad;
  call.checkpoint = matmul.checkpoint;
  return call;
}

}  // namespace fulmen::ops
