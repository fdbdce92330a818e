#include "kernels/matmul/library_epilogues.h"

#include <algorithm>

#include "kernels/matmul/library.h"
#include "ops/matmul.h"
#include "ops/tensor.h"
#include "passes/aliases.h"
#include "passes/simplify/dce.h"
#include "passes/simplify/recognize_gelus.h"
#include "passes/uses.h"
#include "symbolic/assumptions.h"

namespace fulmen::kernels {
namespace {

using namespace ops;

// An epilogue takes a bias only as a dense vector.
std::optional<Matmul> aligned_matmul(const Op& op) {
  std::optional<Matmul> matmul = as_plain_matmul(op);
  if (!matmul || !is_half_on_gpu(op.result())) return std::nullopt;
  auto is_aligned = [](const Expr& size) { return floor_mod(size, kHalfAlignment) == 0 && known_less(0, size); };
  const Value& bias = matmul->bias;
  bool has_plain_bias = !bias || (bias.sizes() == Shape{matmul->n()} && is_contiguous(bias.type()));
  bool fits = is_aligned(matmul->n()) && is_aligned(matmul->k()) && is_contiguous(op.result().type());
  return fits && has_plain_bias ? matmul : std::nullopt;
}

bool goes_to_cublaslt(const Matmul& matmul, const Gpu& gpu) {
  return gpu.has_cublaslt && is_large_matmul(matmul.m().estimate(), matmul.n().estimate(), matmul.k().estimate());
}

// Whether it has the sizes of the kernels for inference, which have epilogues of their own.
bool is_short(const Matmul& matmul, const Gpu& gpu) {
  return matmul.m().estimate() <= (gpu.has_wgmma ? kLeastLargeM : kMmaRows);
}

// A matmul that is to give the result of a later op.
struct Fold {
  Matmul matmul;
  Value result;
};
using Folds = std::unordered_map<const Op*, Fold>;

Folds find_sums(const Trace& trace, const Gpu& gpu) {
  SoleUses uses(trace);
  Aliases aliases(trace);
  ValueMap<size_t> defined_after;
  for (size_t position = 0; position < trace.ops.size(); ++position) {
    for (const Value& result : trace.ops[position]->results) defined_after[result] = position + 1;
  }
  Folds folds;
  ValueSet sums;
  for (const OpRef& op : trace.ops) {
    if (!op->is(prims::kAdd) || !op->args[0].is_tensor() || !op->args[1].is_tensor()) continue;
    Values terms = op->args.tensors();
    std::ranges::sort(terms, {}, [&](const Value& term) { return defined_after[term]; });
    const Op* maker = uses.private_source(terms[1]);
    std::optional<Matmul> matmul = maker != nullptr ? aligned_matmul(*maker) : std::nullopt;
    if (!matmul || !goes_to_cublaslt(*matmul, gpu)) continue;
    // A term that only this sum reads would otherwise never be written to memory.
    Value root = aliases.root(terms[0]);
    const Op* source = uses.producer(root);
    bool is_stored = source == nullptr || source->is(Family::kLibrary) || sums.contains(root) || uses.count(root) > 1;
    if (!is_stored || defined_after[terms[0]] >= defined_after[maker->result()]) continue;
    if (!is_contiguous(terms[0].type()) || !is_contiguous(op->result().type())) continue;
    matmul->addend = terms[0];
    folds[maker] = {*matmul, op->result()};
    sums.insert(op->result());
  }
  return folds;
}

// What is still read once the ops that gave `replaced` are gone.
ValueSet values_read(const Trace& trace, const ValueSet& replaced) {
  ValueSet read(trace.outputs.begin(), trace.outputs.end());
  for (auto op = trace.ops.rbegin(); op != trace.ops.rend(); ++op) {
    auto is_wanted = [&](const Value& result) { return read.contains(result) && !replaced.contains(result); };
    if (!(*op)->is_effectful() && !(*op)->is(Family::kLibrary) && std::ranges::none_of((*op)->results, is_wanted))
      continue;
    for (const Value& operand : (*op)->args.tensors()) read.insert(operand);
  }
  return read;
}

ValueSet results_of(const Folds& folds) {
  ValueSet results;
  for (const auto& [op, fold] : folds) results.insert(fold.result);
  return results;
}

Folds find_gelus(const Trace& trace, const Gpu& gpu) {
  ValueSet matmuls;
  for (const OpRef& op : trace.ops) {
    if (aligned_matmul(*op)) matmuls.insert(op->result());
  }
  ValueMap<Value> gelus = matmuls.empty() ? ValueMap<Value>() : recognize_gelus(trace, matmuls);
  if (gelus.empty()) return {};
  // Any other is better computed by the kernel that reads it.
  ValueSet needed = needed_in_memory(trace, Aliases(trace));
  ValueMap<const Op*> made_by = producers(trace);
  Folds folds;
  for (const OpRef& op : trace.ops) {
    auto gelu = op->results.empty() ? gelus.end() : gelus.find(op->result());
    if (gelu == gelus.end() || !needed.contains(op->result()) || !is_contiguous(op->result().type())) continue;
    const Op* maker = made_by[gelu->second];
    std::optional<Matmul> matmul = aligned_matmul(*maker);
    if (!matmul) continue;
    if (!is_short(*matmul, gpu)) folds.emplace(maker, Fold{*matmul, op->result()});
  }
  // PyTorch's way to the epilogue needs a bias, and cannot keep the input.
  ValueSet read = values_read(trace, results_of(folds));
  std::erase_if(folds, [&](const auto& fold) {
    const Matmul& matmul = fold.second.matmul;
    return (!matmul.bias || read.contains(fold.first->result())) && !goes_to_cublaslt(matmul, gpu);
  });
  return folds;
}

Op folded(Builder& b, const Op& op, const Fold& fold, bool keeps_matmul) {
  const Matmul& matmul = fold.matmul;
  Args args{matmul.a_matrix(b), matmul.b_matrix(b), matmul.bias};
  args.positional.push_back(matmul.addend ? Arg(matmul.addend) : Arg(fold.result.sizes()));
  if (!matmul.addend) args.positional.push_back(keeps_matmul ? Arg(op.result().sizes()) : Arg());
  Op result = b.draft(matmul.addend ? kMmAdd : kMmGelu, args);
  result.results = {fold.result};
  if (keeps_matmul) result.results.push_back(op.result());
  return result;
}

Trace apply_folds(const Trace& trace, const Folds& folds) {
  if (folds.empty()) return trace;
  ValueSet replaced = results_of(folds);
  ValueSet read = values_read(trace, replaced);
  Trace result = trace.without_ops();
  Builder b(result);
  for (const OpRef& op : trace.ops) {
    if (auto fold = folds.find(op.get()); fold != folds.end()) {
      b.append(folded(b.at(*op), *op, fold->second, read.contains(op->result())));
    } else if (op->results.empty() || !replaced.contains(op->result())) {
      b.append(op);
    }
  }
  return eliminate_dead_code(result);
}

}  // namespace

Trace fold_library_epilogues(const Trace& flat, const Options& options) {
  const Gpu& gpu = options.target.gpu;
  auto is_enabled = [&](const OpRef& op) {
    return as_plain_matmul(*op) && op->result().device().is_cuda() && options.enabled(op->result().device());
  };
  if (std::ranges::none_of(flat.ops, is_enabled)) return flat;
  Trace trace = apply_folds(flat, find_gelus(flat, gpu));
  return gpu.has_cublaslt ? apply_folds(trace, find_sums(trace, gpu)) : trace;
}

ValueSet foldable_sums(const Trace& flat, const Gpu& gpu) {
  return gpu.has_cublaslt ? results_of(find_sums(flat, gpu)) : ValueSet();
}

}  // namespace fulmen::kernels
