#include "kernels/matmul/product_writer.h"

#include <algorithm>

#include "codegen/formats.h"
#include "codegen/preludes.h"

namespace fulmen::codegen {

using fusion::kNone;
using fusion::Part;

ProductWriter::ProductWriter(CompoundWriter& writer)
    : out_(writer),
      program_(writer.program),
      input_(program_.windows[fusion::kInputWindow]),
      count_(static_cast<int>(program_.windows.size()) / fusion::kWindowsOfProduct),
      depth_(input_.sizes[1].value()),
      prologue_(find_part(Part::kPrologue)),
      epilogue_(find_part(Part::kEpilogue)),
      together_(epilogue_ != kNone ? count_ : 1),
      has_contiguous_depth_(weight(0).strides[1] == 1) {}

int ProductWriter::find_part(Part::Role role) const {
  auto found = std::ranges::find(program_.parts, role, &Part::role);
  return found == program_.parts.end() ? kNone : static_cast<int>(found - program_.parts.begin());
}

void ProductWriter::begin(std::string_view kind, int64_t threads) {
  out_.source.name = cat("fulmen_", prologue_ != kNone ? "prologue_" : "", kind, program_.packing ? "packed_" : "",
                         count_ > 1 ? "products" : "product", epilogue_ != kNone ? "_epilogue" : "");
  out_.source.prelude += preludes::cuda_products();
  out_.begin(threads);
  out_.line("typedef ", element_type(input_.dtype), " E;");
  if (!program_.packing) return;
  out_.source.prelude += preludes::cuda_packed();
  out_.line("typedef ", packing_type(program_.packing, depth_), " P;");
}

std::string ProductWriter::operands(int product) {
  const fusion::Window& bias = program_.windows[fusion::bias_window(product)];
  std::string layout = program_.packing ? cat(out_.pointer(program_.windows[fusion::scales_window(product)]), ", ",
                                              out_.pointer(program_.windows[fusion::factor_window(product)]))
                                        : out_.number(weight(product).strides[has_contiguous_depth_ ? 0 : 1]);
  Shape bias_strides = bias.buffer == kNone ? Shape{0, 0} : bias.strides;
  return cat("{", out_.pointer(weight(product)), ", ", layout, ", ", out_.pointer(bias), ", ",
             out_.number(bias_strides[0]), ", ", out_.number(bias_strides[1]), ", ", out_.pointer(result(product)),
             "}");
}

int64_t ProductWriter::count_tiles(int64_t width) const {
  int64_t tiles = fusion::divide_up(columns(0), width);
  for (int product = together_; product < count_; ++product) tiles += fusion::divide_up(columns(product), width);
  return tiles;
}

void ProductWriter::choose_operands(std::string_view tile, int64_t width) {
  std::vector<std::string> first;
  first.reserve(together_);
  for (int product = 0; product < together_; ++product) first.push_back(operands(product));
  out_.line(program_.packing ? "fm_packed_operands<E, P>" : "fm_operands<E>", " operands[] = {", join(first), "};");
  out_.line("i32 tile = ", tile, ", columns = ", columns(0), ";");
  int64_t tiles = fusion::divide_up(columns(0), width);
  for (int product = together_; product < count_; ++product) {
    out_.line("if (", tile, " >= ", tiles, ") operands[0] = ", operands(product), ", tile = ", tile, " - ", tiles,
              ", columns = ", columns(product), ";");
    tiles += fusion::divide_up(columns(product), width);
  }
}

bool ProductWriter::use_alignment_of_weights() {
  bool is_aligned = true;
  for (int product = 0; product < count_; ++product)
    is_aligned &= program_.packing ? out_.use_alignment_of_codes(weight(product)) : out_.use_alignment(weight(product));
  return is_aligned;
}

void ProductWriter::write_epilogue() {
  if (epilogue_ == kNone) return;
  out_.write_epilogue(epilogue_, [](int window) { return cat("result", window / fusion::kWindowsOfProduct); });
}

}  // namespace fulmen::codegen
