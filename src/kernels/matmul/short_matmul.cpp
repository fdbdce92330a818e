#include "kernels/matmul/short_matmul.h"

#include "codegen/formats.h"
#include "kernels/matmul/library.h"

namespace fulmen::kernels {
namespace {

constexpr size_t kMostSiblings = 4;

}  // namespace

Answer ShortMatmulTemplate::propose_for(const Site& site, const Operands& matmul) const {
  if (!site.is_inference) return Refusal{"it is only for inference"};
  if (std::optional<Refusal> refused = refusal(site, matmul)) return *refused;
  const Gpu& gpu = site.target.gpu;
  auto gains = [&](const Operands& each) {
    return site.is_forced || each.packing || time(each, gpu) < library_time(each.sizes(), gpu);
  };
  // The estimates are set for lone matmuls, so one that loses gets no credit for its neighbours.
  MatmulGroup group(site, matmul);
  if (gains(matmul)) {
    group.add_siblings(kMostSiblings, [&](const Operands& other) { return !refusal(site, other) && gains(other); });
    add_hooks(group, matmul);
  }
  Candidates all = {site.absorbing(group.absorbed())};
  all[0].time += time(matmul, gpu) - site.kernel_time();
  for (std::string& tiling : site.is_forced ? tilings(matmul, gpu) : std::vector<std::string>())
    all.emplace_back(Candidate(all[0])).configuration = std::move(tiling);
  for (Candidate& candidate : all) {
    candidate.build = [this, group, tiling = candidate.configuration] {
      std::shared_ptr<ShortMatmul> kernel = instance();
      kernel->tiling = tiling;
      return group.join(kernel);
    };
  }
  return all;
}

ShortMatmulWriter::ShortMatmulWriter(const MatmulKernel& kernel, CudaWriter& out)
    : out_(out),
      kernel_(kernel),
      a_(kernel.a),
      count_(static_cast<int>(kernel.matmuls.size())),
      k_(a_.sizes[1].value()),
      together_(kernel.epilogue ? count_ : 1),
      is_k_major_(is_k_major(kernel.matmuls[0].b)) {}

void ShortMatmulWriter::begin(std::string_view kind, int64_t threads) {
  out_.begin(kernel_.name(kind), threads);
  out_.line("typedef ", element_type(a_.dtype), " E;");
  if (kernel_.packing) out_.line("typedef ", packing_type(kernel_.packing, k_), " P;");
}

std::string ShortMatmulWriter::operands(int matmul) {
  const auto& [b, bias, result, scales, factor] = kernel_.matmuls[matmul];
  std::string layout = kernel_.packing ? cat(out_.pointer(scales), ", ", out_.pointer(factor))
                                       : out_.number(b.strides[is_k_major_ ? 0 : 1]);
  return cat("{", out_.pointer(b), ", ", layout, ", ", out_.pointer(bias), ", ", out_.number(bias.strides[0]), ", ",
             out_.number(bias.strides[1]), ", ", out_.pointer(result), "}");
}

int64_t ShortMatmulWriter::count_tiles(int64_t width) const {
  int64_t tiles = divide_up(n(0), width);
  for (int matmul = together_; matmul < count_; ++matmul) tiles += divide_up(n(matmul), width);
  return tiles;
}

void ShortMatmulWriter::choose_operands(std::string_view tile, int64_t width) {
  std::vector<std::string> first;
  first.reserve(together_);
  for (int matmul = 0; matmul < together_; ++matmul) first.push_back(operands(matmul));
  out_.line(kernel_.packing ? "fm_packed_operands<E, P>" : "fm_dense_operands<E>", " operands[] = {", join(first),
            "};");
  out_.line("i32 tile = ", tile, ", columns = ", n(0), ";");
  int64_t tiles = divide_up(n(0), width);
  for (int matmul = together_; matmul < count_; ++matmul) {
    out_.line("if (", tile, " >= ", tiles, ") operands[0] = ", operands(matmul), ", tile = ", tile, " - ", tiles,
              ", columns = ", n(matmul), ";");
    tiles += divide_up(n(matmul), width);
  }
}

bool ShortMatmulWriter::use_alignment_of_weights() {
  bool is_aligned = true;
  for (const MatmulKernel::Member& matmul : kernel_.matmuls)
    is_aligned &= kernel_.packing ? out_.use_alignment_of_codes(matmul.b) : out_.use_alignment(matmul.b);
  return is_aligned;
}

}  // namespace fulmen::kernels
