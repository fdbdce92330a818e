#include "kernels/matmul/narrow_matmuls.h"

#include "ops/matmul.h"
#include "ops/tensor.h"
#include "passes/aliases.h"
#include "passes/uses.h"

namespace fulmen::kernels {
namespace {

using ops::Matmul;
using ops::Term;

constexpr int64_t kMostNarrow = 4;
constexpr int64_t kLeastWide = 8;     // A vector on the CPU.
constexpr int64_t kLeastLong = 1024;  // Below that, the library's call is too short to repay compiling.

bool is_narrow(const Expr& size) { return size.is_constant() && size.value() > 0 && size.value() <= kMostNarrow; }

bool is_long_and_wide(const Expr& first, const Expr& second) {
  return std::max(first.estimate(), second.estimate()) >= kLeastLong &&
         std::min(first.estimate(), second.estimate()) >= kLeastWide;
}

// It adds nothing up, so in any dtype it is only a multiplication.
bool is_outer_product(const Matmul& matmul) {
  return !matmul.is_transposed && !matmul.bias && matmul.k() == 1 && is_basic(matmul.a.dtype()) &&
         matmul.a.device().is_cuda();
}

Value outer_product(Builder& b, const Matmul& matmul, const Shape& sizes) {
  // A sum starts from zero, which turns -0 into 0.
  return Term{b, ops::broadcast(b, matmul.a, sizes)} * ops::broadcast(b, matmul.b, sizes) + 0.0;
}

Value sum_of_outer_products(Builder& b, const Matmul& matmul) {
  Value left = matmul.a_matrix(b);
  Value right = matmul.b_matrix(b);
  auto product = [&](int64_t k) { return Term{b, ops::slice(b, left, 1, k, 1)} * ops::slice(b, right, 0, k, 1); };
  Value total = product(0) + 0.0;
  for (int64_t k = 1; k < matmul.k().value(); ++k) total = product(k) + total;
  return total;
}

// Each column is a reduction over `a` as that is stored, which is how its producer visits it.
Value column_by_column(Builder& b, const Matmul& matmul) {
  Value left = matmul.a_matrix(b);
  Value right = matmul.b_matrix(b);
  bool by_columns = ops::is_by_columns(left);
  Term stored{b, by_columns ? ops::transpose(b, left, 0, 1) : left};
  Values columns;
  for (int64_t n = 0; n < matmul.n().value(); ++n) {
    Value factor = ops::slice(b, right, 1, n, 1);
    Term sums = by_columns ? (stored * factor).sum({0}) : (stored * ops::transpose(b, factor, 0, 1)).sum({1});
    columns.push_back(ops::reshape(b, sums, {matmul.m(), 1}));
  }
  return columns.size() == 1 ? columns[0] : b.emit_one(prims::kCat, {columns, 1});
}

// Each matrix of the batch meets one vector.
Value sums_along_k(Builder& b, const Matmul& matmul) {
  bool has_one_column = matmul.n() == 1;
  Value matrices = has_one_column ? matmul.a : matmul.b;
  Value vectors = ops::transpose(b, has_one_column ? matmul.b : matmul.a, 1, 2);
  int along = has_one_column ? 2 : 1;
  return (Term{b, matrices}.wide() * Term{b, vectors}.wide()).sum({along}).to(matmul.a.dtype());
}

}  // namespace

Trace open_narrow_matmuls(const Trace& trace, const Options& options) {
  Aliases aliases(trace);
  ValueMap<const Op*> made_by = producers(trace);
  auto is_computed_elementwise = [&](const Value& value) {
    auto maker = made_by.find(aliases.root(value));
    return maker != made_by.end() && maker->second->is(Family::kElementwise);
  };
  // Such as the weights of the experts that each token has chosen, which a reduction reads in place.
  SoleUses uses(trace);
  auto is_gathered = [&](const Value& matrices) {
    const Op* maker = uses.private_producer(matrices);
    while (maker != nullptr && maker->is(Family::kView)) maker = uses.private_producer(maker->args[0].tensor());
    return maker != nullptr && maker->is(prims::kGather);
  };
  // Empty for a matmul that stays.
  auto opened = [&](Builder& b, const Matmul& matmul, const Shape& sizes) -> Value {
    if (options.is_inference && is_outer_product(matmul)) return outer_product(b, matmul, sizes);
    if (matmul.is_batched() && matmul.a.rank() == 3 && !matmul.bias && is_basic(matmul.a.dtype()) &&
        (matmul.n() == 1 ? is_gathered(matmul.a) : matmul.a.size(1) == 1 && is_gathered(matmul.b))) {
      return ops::reshape(b, sums_along_k(b, matmul), sizes);
    }
    if (matmul.is_batched() || !is_basic(matmul.a.dtype()) || is_half(matmul.a.dtype())) return {};
    Value product;
    if (is_narrow(matmul.k()) && is_long_and_wide(matmul.m(), matmul.n())) {
      product = sum_of_outer_products(b, matmul);
    } else if (is_narrow(matmul.n()) && is_long_and_wide(matmul.m(), matmul.k()) && is_computed_elementwise(matmul.a)) {
      product = column_by_column(b, matmul);
    } else {
      return {};
    }
    Term shaped{b, ops::reshape(b, product, sizes)};
    return matmul.bias ? shaped + matmul.bias : shaped;
  };

  Trace result = trace.without_ops();
  Builder b(result);
  for (const OpRef& op : trace.ops) {
    std::optional<Matmul> matmul = ops::as_matmul(*op);
    bool is_candidate = matmul && matmul->is_ordinary && options.enabled(op->result().device());
    Value value = is_candidate ? opened(b.at(*op), *matmul, op->result().sizes()) : Value();
    if (!value) {
      b.append(op);
      continue;
    }
    Op copy = b.draft(prims::kCopy, {value, op->result().strides()});
    copy.results = op->results;
    b.append(std::move(copy));
  }
  return result;
}

}  // namespace fulmen::kernels
