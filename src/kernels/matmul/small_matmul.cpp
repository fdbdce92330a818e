#include "codegen/cuda/lanes.h"
#include "codegen/scalar.h"
#include "kernels/matmul/short_matmul.h"

namespace fulmen::kernels {
namespace {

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
class ProductsWriter : ProductWriter {
 public:
  ProductsWriter(const Products& kernel, CudaWriter& out) : ProductWriter(kernel, out), rows_(input_.sizes[0].value()) {
    int64_t lanes = codegen::kVectorBytes / item_size(input_.dtype);
    tile_ = has_contiguous_depth_ ? kTensorCoreColumns : lanes * (columns(0) >= kManyTiles * 4 * lanes ? 4 : 2);
  }

  void write() {
    begin("", kThreads);
    out_.source.tasks = count_tiles(tile_);
    choose_operands("blockIdx.x", tile_);
    declare_product();
    if (kernel_.prologue) {
      out_.open("if (blockIdx.x == 0)");
      out_.prefetch_arguments(*kernel_.prologue);
      out_.close();
    }
    out_.line("fm_await_inputs();");
    out_.line("product.start();");
    load_biases();
    kernel_.prologue ? multiply_after_prologue()
                     : multiply(out_.pointer(input_), input_.strides[0], out_.use_alignment(input_));
    write_results();
    out_.finish();
  }

 private:
  void declare_product() {
    bool is_aligned = use_alignment_of_weights();
    const char* plain = has_contiguous_depth_ ? "fm_row_product" : "fm_column_product";
    out_.line(kernel_.packing ? cat("fm_packed_product<E, P, ", rows_) : cat(plain, "<E, ", rows_, ", ", depth_), ", ",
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
    out_.line("__shared__ __align__(16) ", codegen::memory_type(input_.dtype), " input[", rows_ * depth_, "];");
    out_.open();
    out_.write_hook(*kernel_.prologue);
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
    write_epilogue();
  }

  int64_t rows_;
  int64_t tile_;
};

}  // namespace

void SmallProducts::write(CudaWriter& out) const { ProductsWriter(*this, out).write(); }

}  // namespace fulmen::kernels
