#include "kernels/cuda_writer.h"

#include <algorithm>
#include <sstream>

#include "codegen/cuda/lanes.h"
#include "codegen/formats.h"
#include "codegen/preludes.h"
#include "codegen/scalar.h"
#include "codegen/writer.h"
#include "symbolic/polynomial.h"

namespace fulmen::codegen {
namespace {

using fusion::kNone;

constexpr int64_t kBundleThreads = 128;
constexpr int64_t kLongRow = 1024;
constexpr int64_t kThreadsOfLongRow = 512;
constexpr int64_t kMaxPrefetchedBytes = 1 << 15;
constexpr int kFirstWithEarlyStart = 90;

std::string passed(int position) { return cat("number", position); }

void write_bundle(CompoundWriter& writer) {
  writer.source.name = "fulmen_bundle";
  auto has_long_rows = [](const fusion::Part& part) { return part.program.reduced.value() > kLongRow; };
  writer.begin(std::ranges::any_of(writer.program.parts, has_long_rows) ? kThreadsOfLongRow : kBundleThreads);
  writer.open("if (blockIdx.x == 0)");
  for (size_t part = 0; part < writer.program.parts.size(); ++part) writer.prefetch_arguments(part);
  writer.close();
  writer.line("fm_await_inputs();");
  Expr& blocks = writer.source.tasks;
  for (size_t part = 0; part < writer.program.parts.size(); ++part) {
    std::string block = cat("(blockIdx.x - ", writer.number(blocks), ")");
    blocks = blocks + writer.blocks_of_part(part);
    writer.open(part == 0 ? "" : "else ", "if (blockIdx.x < ", writer.number(blocks), ")");
    writer.write_part(part, {.block = block});
    writer.close();
  }
  writer.finish();
}

}  // namespace

CompoundWriter::CompoundWriter(const fusion::Program& program, CudaSource& source, bool has_aligned_arguments,
                               int architecture)
    : program(program), source(source), architecture(architecture), has_aligned_arguments_(has_aligned_arguments) {
  source.prelude = cat(preludes::cuda(), preludes::common(), formats_prelude(program), preludes::cuda_compound());
  source.alignments.assign(program.buffers.size(), 1);
  source.starts_early = architecture >= kFirstWithEarlyStart;
}

void CompoundWriter::begin(int64_t threads, int64_t epilogue_lanes) {
  source.threads = threads;
  std::vector<Expr> indices;
  for (const fusion::Part& part : program.parts) {
    layouts_.push_back(lay_out_part(part, source.sizes, threads, epilogue_lanes));
    std::ranges::copy(indices_of(part.program, layouts_.back().schedule), std::back_inserter(indices));
  }
  source.indices = Indices(source.sizes.needs_wide_indices(indices));
}

void CompoundWriter::finish(int64_t cluster_blocks, int64_t resident_blocks) {
  close();
  // No pointer is `__restrict__`, which would let loads move ahead of the wait.
  std::vector<std::string> parameters;
  for (const fusion::Buffer& buffer : program.buffers) {
    parameters.push_back(cat(buffer.is_result ? "" : "const ", memory_type(buffer.dtype), "* p", parameters.size()));
  }
  for (int position = 0; position < source.indices.count_passed(); ++position)
    parameters.push_back("i64 " + passed(position));
  for (size_t position = 0; position < source.tensor_maps.size(); ++position)
    parameters.push_back(cat("const __grid_constant__ fm_tensor_map map", position));
  source.kernel = cat("extern \"C\" __global__ void __launch_bounds__(", source.threads, ", ", resident_blocks, ")",
                      cluster_blocks > 1 ? cat(" __attribute__((cluster_dims(", cluster_blocks, ", 1, 1)))") : "", "\n",
                      source.name, "(", join(parameters), ") {\n");
  source.kernel += source.indices.definitions(passed) + text_;
}

void CompoundWriter::write_part(size_t position, const Surroundings& surroundings,
                                const std::function<std::string(int)>& handed) {
  const fusion::Part& part = program.parts[position];
  PartText text =
      codegen::write_part(part.program, layouts_[position], surroundings, has_aligned_arguments_, source.indices);
  for (size_t own = 0; own < part.buffers.size(); ++own) {
    int buffer = part.buffers[own];
    bool is_handed = part.windows[own] != kNone;
    line("const auto b", own, " = ", is_handed ? handed(part.windows[own]) : cat("p", buffer), ";");
    if (!is_handed) source.alignments[buffer] = std::max(source.alignments[buffer], text.alignments[own]);
  }
  std::istringstream statements(text.statements);
  for (std::string statement; std::getline(statements, statement);) line(statement.substr(2));
}

void CompoundWriter::write_epilogue(size_t position, const std::function<std::string(int)>& handed) {
  const fusion::Part& part = program.parts[position];
  Surroundings surroundings{.block = ""};
  for (int own = 0; own < std::ssize(part.buffers); ++own) {
    if (part.windows[own] != kNone) surroundings.held.insert(own);
  }
  write_part(position, surroundings, handed);
}

void CompoundWriter::prefetch_arguments(size_t position) {
  const fusion::Part& part = program.parts[position];
  for (size_t own = 0; own < part.buffers.size(); ++own) {
    const fusion::Buffer& buffer = part.program.buffers[own];
    int64_t bytes = buffer.span.value() * item_size(buffer.dtype);
    if (buffer.is_result || part.windows[own] != kNone || bytes == 0 || bytes > kMaxPrefetchedBytes) continue;
    line("fm_prefetch_together<", source.threads, ", ", bytes, ">(p", part.buffers[own], ");");
  }
}

std::string CompoundWriter::number(const Expr& value) {
  return value.is_constant() ? cat(value, "LL") : source.indices.scalar_text(value);
}

std::string CompoundWriter::pointer(const fusion::Window& window) {
  if (window.buffer == kNone) return "nullptr";
  return window.offset == 0 ? cat("p", window.buffer) : cat("(p", window.buffer, " + ", number(window.offset), ")");
}

std::string CompoundWriter::tensor_map(TensorMap map) {
  source.tensor_maps.push_back(std::move(map));
  return cat("map", source.tensor_maps.size() - 1);
}

bool CompoundWriter::use_alignment(const fusion::Window& window) {
  int64_t lanes = kVectorBytes / item_size(window.dtype);
  auto is_multiple = [&](const Expr& step) { return content(step) % lanes == 0; };
  bool is_aligned = has_aligned_arguments_ && is_multiple(window.offset) &&
                    std::ranges::count_if(window.strides, std::not_fn(is_multiple)) <= 1;
  if (is_aligned) source.alignments[window.buffer] = kVectorBytes;
  return is_aligned;
}

bool CompoundWriter::use_alignment_of_codes(const fusion::Window& window) {
  return use_alignment({window.buffer, window.dtype, window.offset});
}

std::string element_type(DType dtype) { return cat("fm_", short_name(dtype)); }

CudaSource emit_compound(const fusion::Program& program, std::span<const int64_t> parameters,
                         bool has_aligned_arguments, int architecture) {
  CudaSource source{{.sizes = SizeClass(parameters)}};
  CompoundWriter writer(program, source, has_aligned_arguments, architecture);
  if (program.form == fusion::Program::kProducts) {
    write_products(writer);
  } else if (program.form == fusion::Program::kWarpgroupProducts) {
    write_warpgroup_products(writer);
  } else if (program.form == fusion::Program::kMatmul) {
    write_matmul(writer);
  } else if (program.form == fusion::Program::kAttention) {
    write_attention(writer);
  } else if (program.form == fusion::Program::kTiledAttention) {
    write_tiled_attention(writer);
  } else if (program.form == fusion::Program::kSumRows) {
    write_sum_rows(writer);
  } else if (program.form == fusion::Program::kUnpack) {
    write_unpack(writer);
  } else if (program.form == fusion::Program::kTranspose) {
    write_transpose(writer);
  } else {
    write_bundle(writer);
  }
  return source;
}

}  // namespace fulmen::codegen
