#pragma once

#include "kernels/cuda_writer.h"
#include "kernels/matmul/operands.h"

namespace fulmen::kernels {

// Products of one input [rows, depth]. The prologue stores `input`, and the epilogue reads `result0` and so on.
struct Products : CudaInstance {
  Window input;
  std::vector<ProductWindows> products;
  Packing packing;
  std::optional<Hook> prologue, epilogue;

  void fields(Fields& f) override { f(input, products, packing, prologue, epilogue); }
};

struct SmallProducts final : Products {
  void write(CudaWriter& out) const override;
};

struct WarpgroupProducts final : Products {
  void write(CudaWriter& out) const override;
};

// What the schedules of matrix products share. Their kernels have the types `E` and, for packed weights, `P`.
class ProductWriter {
 protected:
  ProductWriter(const Products& kernel, CudaWriter& out);

  const Window& weight(int product) const { return kernel_.products[product].weight; }
  const Window& result(int product) const { return kernel_.products[product].result; }
  int64_t columns(int product) const { return weight(product).sizes[0].value(); }

  void begin(std::string_view kind, int64_t threads);

  // The products lie side by side in tiles of this width, except those that an epilogue combines.
  int64_t count_tiles(int64_t width) const;

  // Declares the `operands` and `columns` of the product that has a tile, and `tile`, its number within that product.
  void choose_operands(std::string_view tile, int64_t width);

  bool use_alignment_of_weights();

  // For element `i`, given the products' `result0`, `result1` and so on.
  void write_epilogue();

  CudaWriter& out_;
  const Products& kernel_;
  const Window& input_;
  const int count_;
  const int64_t depth_;
  const int together_;
  const bool has_contiguous_depth_;

 private:
  std::string operands(int product);
};

}  // namespace fulmen::kernels
