#pragma once

#include "base/text.h"
#include "codegen/source.h"
#include "loops/program.h"

namespace fulmen::codegen {

// A matrix of 16-bit elements in a buffer, as TMA is to read it: in swizzled boxes whose lines have 128 bytes.
struct TensorMap {
  int buffer;
  Expr offset, lines, length, stride;  // In elements.
  int64_t box_lines;
  Shape batch_sizes, batch_strides;  // Of up to three more dimensions, from the innermost. A box is in one matrix.

  // With two of these, the lines and the first batch dimension are an image's columns and rows. A box then has one
  // pixel from each of several successive windows (im2col).
  struct Windows {
    int64_t stride, padding, span;  // The span is from the first tap to the last.
  };
  std::vector<Windows> windows;
};

// Defines an `extern "C" __global__` function called `name`, which takes a pointer for each buffer, then its numbers,
// then its tensor maps.
struct CudaSource : Source {
  int64_t threads = 0;
  std::vector<int> alignments;  // What it assumes of each buffer's address, in bytes.
  bool starts_early = false;    // Waits by itself for the kernel before it, and so may be launched while that runs.
  int64_t shared_bytes = 0;     // Given at launch, besides what it declares.
  bool is_for_one_architecture = false;
  int64_t most_blocks = INT64_MAX;  // Of a persistent kernel, whose blocks then take several tasks each.
  std::vector<TensorMap> tensor_maps;

  // NVRTC's name for what it is compiled to.
  std::string target(int architecture) const { return cat("sm_", architecture, is_for_one_architecture ? "a" : ""); }
};

// The variant for these values of the program's parameters. New results are always taken to be aligned to 16 bytes.
CudaSource emit_cuda(const loops::Program& program, std::span<const int64_t> parameters, bool has_aligned_arguments);

}  // namespace fulmen::codegen
