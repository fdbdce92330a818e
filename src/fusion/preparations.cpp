#include "fusion/preparations.h"

#include "fusion/plan_scatters.h"
#include "fusion/split.h"
#include "kernels/attention/gathered_rows.h"
#include "kernels/convolution/open_convolutions.h"
#include "kernels/flash_attention/stages.h"
#include "kernels/matmul/gated_halves.h"
#include "kernels/matmul/library_epilogues.h"
#include "kernels/matmul/narrow_matmuls.h"
#include "kernels/matmul/packed_weights.h"
#include "kernels/matmul/siblings.h"
#include "kernels/movement/embedding_gradients.h"
#include "loops/in_place.h"
#include "passes/matmul/recognize_contractions.h"
#include "symbolic/assumptions.h"

namespace fulmen::fusion {
namespace {

using namespace kernels;

template <Trace (*kRewrite)(const Trace&, const std::function<bool(Device)>&)>
Trace on_enabled_devices(const Trace& trace, const Options& options) {
  return kRewrite(trace, options.enabled);
}

}  // namespace

Trace Pass::apply(const Trace& trace, const Options& options) const {
  Assumptions::Scope none(nullptr);
  return rewrite(trace, options);
}

std::span<const Pass> preparations() {
  static const std::vector<Pass> kPasses = {
      {"matmuls from sums of products", on_enabled_devices<recognize_contractions>},
      {"opening of convolutions", open_convolutions},
      {"stages of flash attention", flash::open_into_stages},
      {"attention on gathered rows", read_gathered_rows_in_place},
      {"opening of narrow matmuls", open_narrow_matmuls},
      {"planning of scatters", plan_scatters},
      {"splitting of gated matmuls", split_gated_matmuls},
      {"splitting of large ops", split_large_ops},
      {"placement of updates", on_enabled_devices<loops::place_updates>},
      {"sorting of embedding gradients", sort_embedding_gradients},
      {"matmuls with packed weights", multiply_packed_weights},
      {"merging of sibling matmuls",
       [](const Trace& trace, const Options& options) {
         return options.target.gpu.has_cublaslt ? merge_sibling_matmuls(trace) : trace;
       }},
      {"cuBLASLt's epilogues", fold_library_epilogues},
  };
  return kPasses;
}

}  // namespace fulmen::fusion
