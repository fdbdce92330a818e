#include "runtime/library_product.h"

#include <algorithm>

#include "kernels/matmul/library.h"
#include "ops/matmul.h"
#include "runtime/kernels/tuned_matmul.h"

namespace fulmen {
namespace {

using kernels::MatmulProblem;

constexpr uintptr_t kBytesInVector = 16;

std::optional<MatmulProblem::Factor> factor_of(int64_t rows, int64_t columns, const Shape& strides,
                                               std::span<const int64_t> numbers) {
  int64_t between_rows = evaluate(strides[0], numbers);
  int64_t between_columns = evaluate(strides[1], numbers);
  std::optional<MatmulProblem::Factor> factor;
  if (between_columns == 1 && between_rows >= columns) factor = {between_rows, false};
  if (between_rows == 1 && between_columns >= rows) factor = {between_columns, true};
  return factor && factor->stride % ops::kHalfAlignment == 0 && factor->stride <= INT32_MAX ? factor : std::nullopt;
}

bool is_large(const MatmulProblem& problem) {
  return kernels::is_large_matmul(problem.rows, problem.columns, problem.depth);
}

}  // namespace

std::shared_ptr<const LibraryProduct> LibraryProduct::of(const Op& op) {
  std::optional<ops::Matmul> product = kernels::is_marked_for_cublaslt(op) ? ops::matmul_of_call(op) : std::nullopt;
  if (!product || !is_contiguous(op.result().type())) return nullptr;
  bool has_epilogue = product->has_epilogue();
  if (product->bias && product->bias.sizes() != Shape{product->n()}) {
    if (product->bias.sizes() != op.result().sizes()) return nullptr;
    std::swap(product->bias, product->addend);
  }
  auto is_dense_or_absent = [](const Value& term) { return !term || is_contiguous(term.type()); };
  std::optional<Shape> left_strides = view_strides(product->a.type(), {product->m(), product->k()});
  if (!left_strides || !is_dense_or_absent(product->bias) || !is_dense_or_absent(product->addend)) return nullptr;

  auto made = std::make_shared<LibraryProduct>();
  made->fixed_ = {.device = op.result().device().index,
                  .is_bfloat16 = op.result().dtype() == DType::kBF16,
                  .has_bias = static_cast<bool>(product->bias),
                  .has_addend = static_cast<bool>(product->addend),
                  .applies_gelu = product->applies_gelu,
                  .keeps_gelu_input = op.results.size() > 1};
  made->rows_ = product->m();
  made->columns_ = product->n();
  made->depth_ = product->k();
  made->was_folded_large_ = has_epilogue && kernels::is_large_matmul(made->rows_.estimate(), made->columns_.estimate(),
                                                                     made->depth_.estimate());
  made->left_strides_ = *left_strides;
  made->right_strides_ = product->b.strides();
  if (product->is_transposed) std::ranges::reverse(made->right_strides_);
  Values operands = op.args.tensors();
  auto position = [&](const Value& operand) { return std::ranges::find(operands, operand) - operands.begin(); };
  made->left_ = position(product->a);
  made->right_ = position(product->b);
  made->bias_ = position(product->bias);
  made->addend_ = position(product->addend);
  return made;
}

std::optional<MatmulProblem> LibraryProduct::problem(std::span<const int64_t> numbers) const {
  MatmulProblem problem = fixed_;
  problem.rows = evaluate(rows_, numbers);
  problem.columns = evaluate(columns_, numbers);
  problem.depth = evaluate(depth_, numbers);
  if (problem.rows == 0 || (!was_folded_large_ && !is_large(problem))) return std::nullopt;
  auto left = factor_of(problem.rows, problem.depth, left_strides_, numbers);
  auto right = factor_of(problem.depth, problem.columns, right_strides_, numbers);
  bool fits = std::max({problem.rows, problem.columns, problem.depth}) <= INT32_MAX;
  if (!left || !right || !fits || problem.columns % ops::kHalfAlignment != 0) return std::nullopt;
  problem.left = *left;
  problem.right = *right;
  return problem;
}

bool LibraryProduct::launch(const MatmulProblem& problem, const Call& call) const {
  auto is_aligned = [](void* address) { return reinterpret_cast<uintptr_t>(address) % kBytesInVector == 0; };
  if (!std::ranges::all_of(call.operands, is_aligned)) return false;
  kernels::MatmulBuffers buffers{.left = call.operands[left_],
                                 .right = call.operands[right_],
                                 .bias = problem.has_bias ? call.operands[bias_] : nullptr,
                                 .addend = problem.has_addend ? call.operands[addend_] : nullptr,
                                 .result = call.results[0],
                                 .gelu_input = problem.keeps_gelu_input ? call.results[1] : nullptr};
  return kernels::launch_matmul(problem, buffers, call.stream, call.may_try_algorithms && is_large(problem),
                                call.allocate_workspace);
}

}  // namespace fulmen
