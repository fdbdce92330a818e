#pragma once

#include "kernels/cuda_writer.h"
#include "kernels/matmul/products.h"

namespace fulmen::codegen {

// What the schedules of matrix products share. Their kernels have the types `E` and, for packed weights, `P`.
class ProductWriter {
 protected:
  explicit ProductWriter(CompoundWriter& writer);

  const fusion::Window& weight(int product) const { return program_.windows[fusion::weight_window(product)]; }
  const fusion::Window& result(int product) const { return program_.windows[fusion::result_window(product)]; }
  int64_t columns(int product) const { return weight(product).sizes[0].value(); }

  void begin(std::string_view kind, int64_t threads);

  // The products lie side by side in tiles of this width, except those that an epilogue combines.
  int64_t count_tiles(int64_t width) const;

  // Declares the `operands` and `columns` of the product that has a tile, and `tile`, its number within that product.
  void choose_operands(std::string_view tile, int64_t width);

  bool use_alignment_of_weights();

  // For element `i`, given the products' `result0`, `result1` and so on.
  void write_epilogue();

  CompoundWriter& out_;
  const fusion::Program& program_;
  const fusion::Window& input_;
  const int count_;
  const int64_t depth_;
  const int prologue_, epilogue_;
  const int together_;
  const bool has_contiguous_depth_;

 private:
  int find_part(fusion::Part::Role role) const;
  std::string operands(int product);
};

}  // namespace fulmen::codegen
