#include "kernels/cpu_writer.h"

#include "codegen/scalar.h"

namespace fulmen::kernels {

codegen::CpuSource CpuWriter::emit(const CpuInstance& instance, std::span<const int64_t> parameters) {
  codegen::CpuSource source{{.sizes = codegen::SizeClass(parameters)}};
  CpuWriter out(source);
  out.include("codegen/preludes/cpu.inc");
  out.include("codegen/preludes/common.inc");
  instance.write(out);
  source.kernel = cat(codegen::cpu_kernel_head(source.name), " {\n",
                      out.has_named_numbers_ ? source.indices.definitions(codegen::cpu_number) : "",
                      "  fm_align_frame();\n", out.text_, "  return 0;\n}\n");
  return source;
}

std::string CpuWriter::number(const Expr& value) {
  if (value.is_constant()) return cat(value);
  has_named_numbers_ = true;
  return source.indices.scalar_text(value);
}

std::string CpuWriter::pointer(const Window& window) {
  if (!window.is_stored()) return "nullptr";
  return cat("(", codegen::memory_type(window.dtype), "*)buffers[", window.buffer, "] + ", number(window.offset));
}

std::string CpuWriter::packed_matrix(const Packing& packing, int64_t depth, const Window& codes, const Window& scales,
                                     const Window& factor) {
  include("kernels/device/cpu_packed.inc");
  return cat("fm_packed<", packing_type(packing, depth), ">{", pointer(codes), ", ", pointer(scales), ", fm_factor(",
             pointer(factor), ")}");
}

void CpuWriter::pass(const Window& window, size_t rank) {
  Shape numbers = {window.buffer, window.offset};
  numbers.insert(numbers.end(), window.strides.begin(), window.strides.end());
  numbers.resize(2 + rank);
  for (const Expr& each : numbers) source.indices.pass(each);
}

}  // namespace fulmen::kernels
