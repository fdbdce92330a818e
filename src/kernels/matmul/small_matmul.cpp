// Matmuls of a few rows on a GPU. A block takes a tile of columns, for every row and the whole of K.
#include <algorithm>

#include "codegen/cuda/lanes.h"
#include "codegen/scalar.h"
#include "kernels/matmul/library.h"
#include "kernels/matmul/short_matmul.h"

namespace fulmen::kernels {
namespace {

using codegen::kVectorBytes;

constexpr int64_t kThreads = 256;
constexpr int64_t kLoadsInFlight = 8;
constexpr int64_t kMmaColumns = 8;

// Without tensor cores a thread holds the sums of every row, and those of each matmul that the epilogue combines.
constexpr int64_t kMostRowsWithoutMma = 4;
constexpr size_t kMostCombined = 2;

constexpr int64_t kResidentBlocks = 2;
constexpr int64_t kMostCopiedBytes = 30 << 10;

// With fewer than this, tiles are made narrower to occupy the device.
constexpr int64_t kManyTiles = 256;

// By each block, while the previous kernel runs. More than this holds that kernel up.
constexpr int64_t kPrefetchedBytes = 1 << 13;

// About as many as find room while the previous kernel runs.
constexpr int64_t kEarlyBlocks = 512;

// These two are set so that the estimate crosses the library's where, on an H100, the measured times did.
constexpr double kPerBlock = 0.32;    // Of a multiprocessor's time, however short K is.
constexpr double kPerK = 1.0 / 3200;  // For a block that has the GPU to itself.

// An N-major b is read in narrow strips.
constexpr double kBandwidthInStrips = 2.0 / 3;

int64_t tile_columns(DType dtype, int64_t n, bool is_k_major) {
  int64_t lanes = kVectorBytes / item_size(dtype);
  return is_k_major ? kMmaColumns : lanes * (n >= kManyTiles * 4 * lanes ? 4 : 2);
}

// A block computes its tile of all the matmuls if an epilogue combines them, and otherwise of one.
class Writer : ShortMatmulWriter {
 public:
  Writer(const MatmulKernel& kernel, CudaWriter& out)
      : ShortMatmulWriter(kernel, out), m_(a_.sizes[0].value()), tile_(choose_tile()) {}

  void write() {
    out_.include(kernel_.packing ? "kernels/matmul/cuda_small_packed.inc" : "kernels/matmul/cuda_small.inc");
    begin("small", kThreads);
    out_.source.tasks = count_tiles(tile_);
    choose_operands("blockIdx.x", tile_);
    declare_matmul();
    if (kernel_.prologue) {
      out_.open("if (blockIdx.x == 0)");
      out_.prefetch_arguments(*kernel_.prologue);
      out_.close();
    }
    out_.line("fm_await_inputs();");
    out_.line("matmul.start();");
    load_biases();
    kernel_.prologue ? multiply_after(*kernel_.prologue)
    : copies_input() ? multiply_copy()
                     : multiply(out_.pointer(a_), a_.strides[0], out_.use_alignment(a_));
    write_results();
    out_.finish(1, kResidentBlocks);
  }

 private:
  // Each block repeats the prologue, which is slow beside a narrow tile of a packed weight. So such tiles are made wide
  // enough for all blocks to run at once, if a thread can finish each element.
  int64_t choose_tile() const {
    if (!kernel_.packing) return tile_columns(a_.dtype, n(0), is_k_major_);
    int64_t part = 2 * kMmaColumns / together_;
    int64_t tile = part;
    while (kernel_.prologue && count_tiles(tile) > kResidentBlocks * out_.gpu.multiprocessors &&
           m_ * (tile + part) <= kThreads)
      tile += part;
    return tile;
  }

  // The input is read many times between the loads of a packed weight, which must not wait for it.
  bool copies_input() const {
    return kernel_.packing && m_ * k_ * item_size(a_.dtype) <= kMostCopiedBytes &&
           k_ * item_size(a_.dtype) % kVectorBytes == 0;
  }

  void multiply_copy() {
    int64_t lanes = kVectorBytes / item_size(a_.dtype);
    out_.line("__shared__ __align__(16) ", codegen::memory_type(a_.dtype), " input[", m_ * k_, "];");
    out_.line("_Pragma(\"unroll\") for (i32 first = 0; first < ", m_ * k_, "; first += ", kThreads * lanes, ")");
    out_.line("  if (const i32 n = first + threadIdx.x * ", lanes, "; n < ", m_ * k_,
              ") *(fm_words*)(input + n) = fm_load_words<", int{out_.use_alignment(a_)}, ">(", out_.pointer(a_),
              " + n / ", k_, " * ", out_.number(a_.strides[0]), " + n % ", k_, ");");
    out_.line("__syncthreads();");
    multiply("input", k_, true);
  }

  void declare_matmul() {
    bool is_aligned = use_alignment_of_weights();
    const char* dense = is_k_major_ ? "fm_k_major_matmul" : "fm_n_major_matmul";
    out_.line(kernel_.packing ? cat("fm_packed_matmul<E, P, ", m_) : cat(dense, "<E, ", m_, ", ", k_), ", ", tile_,
              ", ", together_, ", ", kThreads, ", ", kLoadsInFlight, ", ", int{is_aligned},
              "> matmul(operands, tile * ", tile_, ", columns);");
    out_.line("if (blockIdx.x < ", kEarlyBlocks, ") matmul.prefetch(",
              kernel_.packing ? 2 * kPrefetchedBytes : kPrefetchedBytes, ");");
  }

  // A thread for each element of the tile finishes it.
  void load_biases() {
    out_.line("const i32 row = threadIdx.x / ", tile_, ", column = tile * ", tile_, " + threadIdx.x % ", tile_, ";");
    out_.line("const bool has_element = row < ", m_, " && column < columns;");
    for (int matmul = 0; matmul < together_; ++matmul)
      out_.line("const float bias", matmul, " = has_element ? operands[", matmul, "].bias_at(row, column) : 0;");
  }

  void multiply(const std::string& input, const Expr& stride, bool is_aligned) {
    out_.line("__shared__ decltype(matmul)::Sums sums;");
    out_.line("matmul.template multiply<", int{is_aligned}, ">(", input, ", ", out_.number(stride), ", sums);");
  }

  void multiply_after(const Hook& prologue) {
    out_.line("__shared__ __align__(16) ", codegen::memory_type(a_.dtype), " input[", m_ * k_, "];");
    out_.open();
    out_.write_hook(prologue);
    out_.close();
    out_.line("__syncthreads();");
    if (a_.is_stored()) {
      out_.line("for (i32 k = threadIdx.x; blockIdx.x == 0 && k < ", m_ * k_, "; k += ", kThreads, ") p", a_.buffer,
                "[k] = input[k];");
    }
    multiply("input", k_, true);
  }

  void write_results() {
    out_.line("__syncthreads();");
    out_.line("if (!has_element) return;");
    out_.line("const ", out_.source.indices.type(), " i = (i64)row * columns + column;");
    for (int matmul = 0; matmul < together_; ++matmul) {
      out_.line("const auto result", matmul, " = E::narrow(sums.total(", matmul, ", threadIdx.x) + bias", matmul, ");");
      if (result(matmul).is_stored())
        out_.line("operands[", matmul, "].result[(i64)row * columns + column] = result", matmul, ";");
    }
    if (kernel_.epilogue) out_.write_hook(*kernel_.epilogue);
  }

  int64_t m_, tile_;
};

struct SmallMatmul final : ShortMatmul {
  void write(CudaWriter& out) const override { Writer(*this, out).write(); }
};

struct SmallMatmulTemplate final : ShortMatmulTemplate {
  SmallMatmulTemplate() : ShortMatmulTemplate("small_matmul") {}

  std::optional<Refusal> refusal(const Site& site, const Operands& matmul) const override {
    DType dtype = matmul.dtype();
    if (!is_half(dtype) && dtype != DType::kF32) return Refusal{"the dtype is neither float32 nor a half type"};
    if (!is_fixed_side(matmul.m()) || !is_fixed_side(matmul.n()) || !is_fixed_side(matmul.k()))
      return Refusal{"a size is symbolic, 0 or huge"};
    bool uses_mma = is_half(dtype) && site.target.gpu.has_mma && is_k_major(matmul.b);
    if (int64_t most = uses_mma ? kMmaRows : kMostRowsWithoutMma; matmul.m().value() > most)
      return Refusal{cat("M is above ", most)};
    if (!is_k_major(matmul.a)) return Refusal{"the input is not contiguous along K"};
    int along = is_k_major(matmul.b) ? 1 : 0;
    if (matmul.b.strides[along] != 1 || matmul.b.sizes[along].value() * item_size(dtype) % kVectorBytes != 0)
      return Refusal{"the weight's lines are not whole vectors of 16 bytes"};
    return std::nullopt;
  }

  double time(const Operands& matmul, const Gpu& gpu) const override {
    MatmulSizes sizes = matmul.sizes();
    double item = matmul.packing ? matmul.packing.format->bits / 8.0 : item_size(sizes.dtype);
    double reading = sizes.weights() * item / gpu.bandwidth / (is_k_major(matmul.b) ? 1 : kBandwidthInStrips);
    auto blocks = static_cast<double>(divide_up(sizes.n, tile_columns(sizes.dtype, sizes.n, is_k_major(matmul.b))));
    return kEarlyLaunch +
           std::max({reading, blocks / gpu.multiprocessors * kPerBlock, static_cast<double>(sizes.k) * kPerK});
  }

  void add_hooks(MatmulGroup& group, const Operands& /*first*/) const override {
    if (group.matmul_count() <= kMostCombined) group.add_epilogue();
    group.add_prologue();
  }

  std::shared_ptr<ShortMatmul> instance() const override { return std::make_shared<SmallMatmul>(); }
};

}  // namespace

const Template& small_matmul_template() {
  static const SmallMatmulTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels
