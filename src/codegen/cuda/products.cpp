#include "fusion/products.h"

#include <algorithm>

#include "codegen/cuda/compound.h"
#include "codegen/cuda/lanes.h"
#include "codegen/formats.h"
#include "codegen/preludes.h"
#include "codegen/scalar.h"

namespace fulmen::codegen {
namespace {

using fusion::kNone;
using fusion::Part;
using fusion::Window;

constexpr int64_t kThreads = 256;
constexpr int64_t kLoadsInFlight = 8;
constexpr int64_t kTensorCoreColumns = 8;

// With fewer than this, tiles are made narrower to occupy the device.
constexpr int64_t kManyTiles = 256;

// By each block, while the previous kernel runs. More than this holds that kernel up.
constexpr int64_t kPrefetchedBytes = 1 << 13;

// About as many as find room while the previous kernel runs.
constexpr int64_t kEarlyBlocks = 512;

// A block computes a tile of columns, for every row. It does so for all the products if an epilogue combines them,
// and otherwise for one.
class ProductsWriter {
 public:
  explicit ProductsWriter(CompoundWriter& writer)
      : out_(writer),
        program_(writer.program),
        input_(program_.windows[fusion::kInputWindow]),
        count_(static_cast<int>(program_.windows.size()) / fusion::kWindowsOfProduct),
        rows_(input_.sizes[0].value()),
        depth_(input_.sizes[1].value()),
        prologue_(find_part(Part::kPrologue)),
        epilogue_(find_part(Part::kEpilogue)),
        together_(epilogue_ != kNone ? count_ : 1),
        has_contiguous_depth_(weight(0).strides[1] == 1) {
    int64_t lanes = kVectorBytes / item_size(input_.dtype);
    tile_ = has_contiguous_depth_ ? kTensorCoreColumns : lanes * (columns(0) >= kManyTiles * 4 * lanes ? 4 : 2);
  }

  void write() {
    out_.source.name = cat("fulmen_", prologue_ != kNone ? "prologue_" : "", program_.packing ? "packed_" : "",
                           count_ > 1 ? "products" : "product", epilogue_ != kNone ? "_epilogue" : "");
    out_.source.prelude += preludes::cuda_products();
    out_.begin(kThreads);
    out_.line("typedef ", element_type(input_.dtype), " E;");
    if (program_.packing) {
      out_.source.prelude += preludes::cuda_packed();
      out_.line("typedef ", packing_type(program_.packing, depth_), " P;");
    }
    choose_operands();
    declare_product();
    if (prologue_ != kNone) {
      out_.open("if (blockIdx.x == 0)");
      out_.prefetch_arguments(prologue_);
      out_.close();
    }
    out_.line("fm_await_inputs();");
    out_.line("product.start();");
    load_biases();
    prologue_ != kNone ? multiply_after_prologue()
                       : multiply(out_.pointer(input_), input_.strides[0], out_.use_alignment(input_));
    write_results();
    out_.finish();
  }

 private:
  int find_part(Part::Role role) const {
    auto found = std::ranges::find(program_.parts, role, &Part::role);
    return found == program_.parts.end() ? kNone : static_cast<int>(found - program_.parts.begin());
  }

  const Window& weight(int product) const { return program_.windows[fusion::weight_window(product)]; }
  const Window& bias(int product) const { return program_.windows[fusion::bias_window(product)]; }
  const Window& result(int product) const { return program_.windows[fusion::result_window(product)]; }
  int64_t columns(int product) const { return weight(product).sizes[0].value(); }

  std::string operands(int product) {
    std::string layout = program_.packing ? cat(out_.pointer(program_.windows[fusion::scales_window(product)]), ", ",
                                                out_.pointer(program_.windows[fusion::factor_window(product)]))
                                          : out_.number(weight(product).strides[has_contiguous_depth_ ? 0 : 1]);
    Shape bias_strides = bias(product).buffer == kNone ? Shape{0, 0} : bias(product).strides;
    return cat("{", out_.pointer(weight(product)), ", ", layout, ", ", out_.pointer(bias(product)), ", ",
               out_.number(bias_strides[0]), ", ", out_.number(bias_strides[1]), ", ", out_.pointer(result(product)),
               "}");
  }

  void choose_operands() {
    std::vector<std::string> first;
    first.reserve(together_);
    for (int product = 0; product < together_; ++product) first.push_back(operands(product));
    out_.line(program_.packing ? "fm_packed_operands<E, P>" : "fm_operands<E>", " operands[] = {", join(first), "};");
    out_.line("i32 tile = blockIdx.x, columns = ", columns(0), ";");
    int64_t tiles = fusion::divide_up(columns(0), tile_);
    for (int product = together_; product < count_; ++product) {
      out_.line("if (blockIdx.x >= ", tiles, ") operands[0] = ", operands(product), ", tile = blockIdx.x - ", tiles,
                ", columns = ", columns(product), ";");
      tiles += fusion::divide_up(columns(product), tile_);
    }
    out_.source.tasks = tiles;
  }

  void declare_product() {
    bool is_aligned = true;
    for (int product = 0; product < count_; ++product)
      is_aligned &=
          program_.packing ? out_.use_alignment_of_codes(weight(product)) : out_.use_alignment(weight(product));
    const char* plain = has_contiguous_depth_ ? "fm_row_product" : "fm_column_product";
    out_.line(program_.packing ? cat("fm_packed_product<E, P, ", rows_) : cat(plain, "<E, ", rows_, ", ", depth_), ", ",
              tile_, ", ", together_, ", ", out_.source.threads, ", ", kLoadsInFlight, ", ", int{is_aligned},
              "> product(operands, tile * ", tile_, ", columns);");
    out_.line("if (blockIdx.x < ", kEarlyBlocks, ") product.prefetch(", kPrefetchedBytes, ");");
  }

  // A thread for each element of the tile finishes it.
  void load_biases() {
    out_.line("const i32 row = threadIdx.x / ", tile_, ", column = tile * ", tile_, " + threadIdx.x % ", tile_, ";");
    out_.line("const bool has_element = row < ", rows_, " && column < columns;");
    for (int product = 0; product < together_; ++product) {
      out_.line("const float bias", product, " = has_element ? operands[", product, "].bias_at(row, column) : 0;");
    }
  }

  void multiply(const std::string& input, const Expr& stride, bool is_aligned) {
    out_.line("__shared__ decltype(product)::Sums sums;");
    out_.line("product.template multiply<", int{is_aligned}, ">(", input, ", ", out_.number(stride), ", sums);");
  }

  void multiply_after_prologue() {
    const Part& part = program_.parts[prologue_];
    Surroundings surroundings{.block = "0"};
    for (int own = 0; own < std::ssize(part.buffers); ++own) {
      if (part.program.buffers[own].is_result && part.windows[own] == kNone) surroundings.stored_once.insert(own);
    }
    out_.line("__shared__ __align__(16) ", memory_type(input_.dtype), " input[", rows_ * depth_, "];");
    out_.open();
    out_.write_part(prologue_, surroundings, [](int /*window*/) { return "input"; });
    out_.close();
    out_.line("__syncthreads();");
    if (input_.buffer != kNone) {
      out_.line("for (i32 k = threadIdx.x; blockIdx.x == 0 && k < ", rows_ * depth_, "; k += ", out_.source.threads,
                ") p", input_.buffer, "[k] = input[k];");
    }
    multiply("input", depth_, true);
  }

  void write_results() {
    out_.line("__syncthreads();");
    out_.line("if (!has_element) return;");
    out_.line("const ", out_.source.indices.type(), " i = (i64)row * columns + column;");
    for (int product = 0; product < together_; ++product) {
      out_.line("const auto result", product, " = E::narrow(sums.total(", product, ", threadIdx.x) + bias", product,
                ");");
      if (result(product).buffer != kNone)
        out_.line("operands[", product, "].result[(i64)row * columns + column] = result", product, ";");
    }
    if (epilogue_ == kNone) return;
    const Part& part = program_.parts[epilogue_];
    Surroundings surroundings{.block = ""};
    for (int own = 0; own < std::ssize(part.buffers); ++own) {
      if (part.windows[own] != kNone) surroundings.held.insert(own);
    }
    out_.write_part(epilogue_, surroundings,
                    [](int window) { return cat("result", window / fusion::kWindowsOfProduct); });
  }

  CompoundWriter& out_;
  const fusion::Program& program_;
  const Window& input_;
  int count_;
  int64_t rows_, depth_;
  int prologue_, epilogue_;
  int together_;
  bool has_contiguous_depth_;
  int64_t tile_;
};

}  // namespace

void write_products(CompoundWriter& writer) { ProductsWriter(writer).write(); }

}  // namespace fulmen::codegen
