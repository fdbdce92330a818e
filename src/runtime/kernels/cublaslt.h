#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <string>
#include <vector>

// The cuBLASLt that PyTorch has loaded. The device's context must be current for every call.
namespace fulmen::kernels {

bool has_cublaslt();

// A half-precision `left @ right + bias + addend`. Results and addends are dense and stored by rows.
struct MatmulProblem {
  struct Factor {
    int64_t stride = 0;  // Between rows, or between columns if it is stored by those.
    bool is_by_columns = false;
    auto operator<=>(const Factor&) const = default;
  };

  int device = 0;
  bool is_bfloat16 = false;
  int64_t rows = 0, columns = 0, depth = 0;
  Factor left, right;
  bool has_bias = false, has_addend = false;
  bool applies_gelu = false, keeps_gelu_input = false;

  auto operator<=>(const MatmulProblem&) const = default;
};

// Each is aligned to 16 bytes, or is null if the problem lacks it. The addend may be the result.
struct MatmulBuffers {
  void *left = nullptr, *right = nullptr, *bias = nullptr, *addend = nullptr, *result = nullptr, *gelu_input = nullptr;
};

struct MatmulAlgorithm {
  std::array<uint64_t, 8> opaque;
  size_t workspace_bytes;
  std::array<int32_t, 6> unused;
};

// The library's descriptors for one problem. One thread at a time may use it.
class Matmul {
 public:
  // `buffers` are those of any call.
  Matmul(const MatmulProblem& problem, const MatmulBuffers& buffers);
  Matmul(const Matmul&) = delete;
  Matmul& operator=(const Matmul&) = delete;
  ~Matmul();

  // Up to `count`, with the library's favourite first. All of them sum in float32.
  std::vector<MatmulAlgorithm> algorithms(int count) const;

  void launch(const MatmulAlgorithm& algorithm, const MatmulBuffers& buffers, void* workspace, void* stream);

  // The problem, the GPU's model and the library's version.
  std::string identity() const;

 private:
  void point_at(const MatmulBuffers& buffers);

  MatmulProblem problem_;
  void *handle_, *operation_ = nullptr, *left_ = nullptr, *right_ = nullptr, *result_ = nullptr;
};

// Whether the two add each element's terms in the same order, and so give the same bits.
bool sum_alike(const MatmulAlgorithm& first, const MatmulAlgorithm& second);

}  // namespace fulmen::kernels
