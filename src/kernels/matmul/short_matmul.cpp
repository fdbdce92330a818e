#include "kernels/matmul/short_matmul.h"

#include <algorithm>

namespace fulmen::kernels {

ProductWriter::ProductWriter(const Products& kernel, CudaWriter& out)
    : out_(out),
      kernel_(kernel),
      input_(kernel.input),
      count_(static_cast<int>(kernel.products.size())),
      depth_(input_.sizes[1].value()),
      together_(kernel.epilogue ? count_ : 1),
      has_contiguous_depth_(weight(0).strides[1] == 1) {}

void ProductWriter::begin(std::string_view kind, int64_t threads) {
  out_.include("kernels/matmul/cuda_small.inc");
  out_.begin(cat("fulmen_", kernel_.prologue ? "prologue_" : "", kind, kernel_.packing ? "packed_" : "",
                 count_ > 1 ? "products" : "product", kernel_.epilogue ? "_epilogue" : ""),
             threads);
  out_.line("typedef ", element_type(input_.dtype), " E;");
  if (!kernel_.packing) return;
  out_.include("kernels/matmul/cuda_small_packed.inc");
  out_.line("typedef ", packing_type(kernel_.packing, depth_), " P;");
}

std::string ProductWriter::operands(int product) {
  const Window& bias = kernel_.products[product].bias;
  std::string layout = kernel_.packing ? cat(out_.pointer(kernel_.products[product].scales), ", ",
                                             out_.pointer(kernel_.products[product].factor))
                                       : out_.number(weight(product).strides[has_contiguous_depth_ ? 0 : 1]);
  Shape bias_strides = bias.buffer == kNone ? Shape{0, 0} : bias.strides;
  return cat("{", out_.pointer(weight(product)), ", ", layout, ", ", out_.pointer(bias), ", ",
             out_.number(bias_strides[0]), ", ", out_.number(bias_strides[1]), ", ", out_.pointer(result(product)),
             "}");
}

int64_t ProductWriter::count_tiles(int64_t width) const {
  int64_t tiles = divide_up(columns(0), width);
  for (int product = together_; product < count_; ++product) tiles += divide_up(columns(product), width);
  return tiles;
}

void ProductWriter::choose_operands(std::string_view tile, int64_t width) {
  std::vector<std::string> first;
  first.reserve(together_);
  for (int product = 0; product < together_; ++product) first.push_back(operands(product));
  out_.line(kernel_.packing ? "fm_packed_operands<E, P>" : "fm_operands<E>", " operands[] = {", join(first), "};");
  out_.line("i32 tile = ", tile, ", columns = ", columns(0), ";");
  int64_t tiles = divide_up(columns(0), width);
  for (int product = together_; product < count_; ++product) {
    out_.line("if (", tile, " >= ", tiles, ") operands[0] = ", operands(product), ", tile = ", tile, " - ", tiles,
              ", columns = ", columns(product), ";");
    tiles += divide_up(columns(product), width);
  }
}

bool ProductWriter::use_alignment_of_weights() {
  bool is_aligned = true;
  for (int product = 0; product < count_; ++product)
    is_aligned &= kernel_.packing ? out_.use_alignment_of_codes(weight(product)) : out_.use_alignment(weight(product));
  return is_aligned;
}

void ProductWriter::write_epilogue() {
  if (kernel_.epilogue) out_.write_hook(*kernel_.epilogue);
}

}  // namespace fulmen::kernels
