#pragma once

#include <functional>
#include <memory>

#include "ir/op.h"
#include "runtime/kernels/cublaslt.h"

namespace fulmen {

// A matrix product that goes to cuBLASLt without PyTorch, for the epilogues and algorithms that PyTorch does not offer.
class LibraryProduct {
 public:
  // Null unless the fuser has marked the op, and the library can read its operands as they are laid out.
  static std::shared_ptr<const LibraryProduct> of(const Op& op);

  struct Call {
    std::span<void* const> operands;  // In the order of the op's tensors.
    std::span<void* const> results;
    void* stream;
    bool may_try_algorithms;

    // Gives device memory that stays valid until the work in the stream has used it.
    std::function<void*(size_t bytes)> allocate_workspace;
  };

  // None if PyTorch is to run the op at these sizes.
  std::optional<kernels::MatmulProblem> problem(std::span<const int64_t> numbers) const;

  // False if nothing was done, and PyTorch is to run the op after all.
  bool launch(const kernels::MatmulProblem& problem, const Call& call) const;

 private:
  kernels::MatmulProblem fixed_;   // All but the sizes and strides.
  bool was_folded_large_ = false;  // At smaller sizes too, PyTorch would need a second kernel for its epilogue.
  Expr rows_, columns_, depth_;
  Shape left_strides_, right_strides_;
  size_t left_ = 0, right_ = 0, bias_ = 0, addend_ = 0;  // Among the operands.
};

}  // namespace fulmen
