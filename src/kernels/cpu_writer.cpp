#include "kernels/cpu_writer.h"

#include <bit>

#include "base/text.h"
#include "codegen/formats.h"
#include "codegen/kernel_name.h"
#include "codegen/preludes.h"
#include "codegen/scalar.h"
#include "kernels/matmul/blocked_products.h"
#include "kernels/attention/cpu_attention.h"
#include "kernels/matmul/packed_weights.h"
#include "kernels/matmul/products.h"

namespace fulmen::codegen {
namespace {

using fusion::Window;

constexpr int64_t kColumnsOfTask = 8;
constexpr int64_t kBlockedScratchBytes = 288 << 10;
constexpr int64_t kAttentionScratchBytes = 184 << 10;

class CallWriter {
 public:
  CallWriter(const fusion::Program& program, CpuSource& source) : program_(program), source_(source) {}

  std::string unpacking() {
    const Window& result = program_.windows[fusion::kUnpackedWindow];
    source_.tasks = result.sizes[0];
    source_.work = product(result.sizes);
    std::string narrow = is_half(result.dtype) ? cat("fm_round_", short_name(result.dtype), "(x)") : "x";
    return cat("fm_unpack(", matrix(fusion::kCodesWindow, fusion::kScalesWindow, result.sizes[1]), ", ",
               pointer(result), ", begin, end, [](float x) { return ", to_memory(result.dtype, narrow), "; });");
  }

  std::string multiplication() {
    const Window& input = program_.windows[fusion::kInputWindow];
    const Window& bias = program_.windows[fusion::bias_window(0)];
    const Window& result = program_.windows[fusion::result_window(0)];
    source_.tasks = fusion::divide_up(result.sizes[1], kColumnsOfTask);
    source_.work = product(result.sizes) * input.sizes[1];
    Shape bias_strides = bias.buffer == fusion::kNone ? Shape{0, 0} : bias.strides;
    const Window& dense = program_.windows[fusion::weight_window(0)];
    std::string weight =
        program_.packing ? matrix(fusion::weight_window(0), fusion::scales_window(0), input.sizes[1])
                         : cat("fm_dense<", input.sizes[1], ">{", pointer(dense), ", ", number(dense.strides[0]), "}");
    return cat("fm_multiply<", result.sizes[0], ", ", result.sizes[1], ", ", input.sizes[1], ">(", weight, ", ",
               pointer(input), ", {", pointer(bias), ", ", number(bias_strides[0]), ", ", number(bias_strides[1]),
               "}, ", pointer(result), ", begin * ", kColumnsOfTask, ", end * ", kColumnsOfTask, ");");
  }

 private:
  std::string number(const Expr& value) {
    return value.is_constant() ? cat(value) : source_.indices.scalar_text(value);
  }

  std::string pointer(const Window& window) {
    if (window.buffer == fusion::kNone) return "nullptr";
    return cat("(", memory_type(window.dtype), "*)buffers[", window.buffer, "] + ", number(window.offset));
  }

  // The factor's window follows that of the scales.
  std::string matrix(int codes, int scales, const Expr& depth) {
    const std::vector<Window>& windows = program_.windows;
    return cat("fm_packed<", packing_type(program_.packing, depth.value()), ">{", pointer(windows[codes]), ", ",
               pointer(windows[scales]), ", fm_factor(", pointer(windows[scales + 1]), ")}");
  }

  const fusion::Program& program_;
  CpuSource& source_;
};

// The buffer, offset and strides of each. Strides that a window lacks are 0.
void pass_windows(const fusion::Program& program, size_t rank, CpuSource& source) {
  for (const Window& window : program.windows) {
    Shape numbers = {window.buffer, window.offset};
    numbers.insert(numbers.end(), window.strides.begin(), window.strides.end());
    numbers.resize(2 + rank);
    for (const Expr& number : numbers) source.indices.pass(number);
  }
}

// The sizes and even the buffers' positions are passed, so that one source serves every product.
void write_blocked_product(const fusion::Program& program, CpuSource& source) {
  const Shape& sizes = program.windows[fusion::kBlockedResult].sizes;
  const Expr& depth = program.windows[fusion::kLeftFactor].sizes[1];
  for (const Expr& size : {sizes[0], sizes[1], depth}) source.indices.pass(size);
  pass_windows(program, 2, source);
  source.tasks = fusion::blocked_tasks(sizes[0], sizes[1]);
  source.work = product(sizes) * depth;
  source.scratch_bytes = kBlockedScratchBytes;
  source.prelude +=
      cat("constexpr int kBlockRows = ", fusion::kBlockRows, ", kTaskColumns = ", fusion::kTaskColumns,
          ", kScratchBytes = ", kBlockedScratchBytes, ";\n", preludes::cpu_blocks(), preludes::cpu_blocked_products());
  source.kernel += "  fm_align_frame();\n  fm_multiply_tasks(buffers, numbers, scratch, begin, end);\n";
}

void write_attention(const fusion::Program& program, CpuSource& source) {
  const Shape& queries = program.windows[fusion::kCpuQueries].sizes;
  const Shape& keys = program.windows[fusion::kCpuKeys].sizes;
  int64_t scale = std::bit_cast<uint32_t>(static_cast<float>(program.scale));
  int64_t is_causal = program.is_causal ? 1 : 0;
  int64_t has_mask = program.windows[fusion::kCpuMask].buffer == fusion::kNone ? 0 : 1;
  for (const Expr& number : Shape{queries[1], keys[1], queries[2], keys[2], queries[3], scale, is_causal, has_mask})
    source.indices.pass(number);
  pass_windows(program, 4, source);
  bool is_forward = program.form == fusion::Program::kCpuAttention;
  source.tasks = queries[0] * (is_forward ? queries[1] * fusion::divide_up(queries[2], fusion::kTaskQueries) : keys[1]);
  source.work = product(queries) * keys[2];
  source.scratch_bytes = kAttentionScratchBytes;
  source.prelude += cat("constexpr int kTaskQueries = ", fusion::kTaskQueries,
                        ", kMostFeatures = ", fusion::kMostCpuFeatures, ", kScratchBytes = ", kAttentionScratchBytes,
                        ";\n", preludes::cpu_math(), preludes::cpu_blocks(), preludes::cpu_attention());
  source.kernel += cat("  fm_align_frame();\n  ", is_forward ? "fm_attend_tasks" : "fm_attention_gradient_tasks",
                       "(buffers, numbers, scratch, begin, end);\n");
}

void write_call(const fusion::Program& program, CpuSource& source) {
  CallWriter writer(program, source);
  std::string call = program.form == fusion::Program::kUnpack ? writer.unpacking() : writer.multiplication();
  if (program.packing) source.prelude += cat(preludes::formats(), preludes::cpu_packed());
  source.kernel += cat(source.indices.definitions(cpu_number), "  fm_align_frame();\n  ", call, '\n');
}

}  // namespace

CpuSource emit_compound_for_cpu(const fusion::Program& program, std::span<const int64_t> parameters) {
  CpuSource source{{.sizes = SizeClass(parameters)}};
  source.prelude = cat(preludes::cpu(), preludes::common(), preludes::cpu_products());
  source.kernel = cat(cpu_kernel_head(kernel_name(program)), " {\n");
  if (program.form == fusion::Program::kBlockedProduct) {
    write_blocked_product(program, source);
  } else if (program.form == fusion::Program::kCpuAttention ||
             program.form == fusion::Program::kCpuAttentionGradients) {
    write_attention(program, source);
  } else {
    write_call(program, source);
  }
  source.kernel += "  return 0;\n}\n";
  return source;
}

}  // namespace fulmen::codegen
