#include "fusion/preparations.h"

#include "fusion/plan_scatters.h"
#include "fusion/split.h"
#include "kernels/attention/gathered_rows.h"
#include "kernels/convolution/open_convolutions.h"
#include "kernels/flash_attention/stages.h"
#include "kernels/hopper_matmul/sums_of_matmuls.h"
#include "kernels/hopper_matmul/widened_matmuls.h"
#include "kernels/matmul/library_epilogues.h"
#include "kernels/matmul/narrow_matmuls.h"
#include "kernels/matmul/packed_weights.h"
#include "kernels/matmul/sliced_matmuls.h"
#include "kernels/movement/embedding_gradients.h"
#include "loops/in_place.h"
#include "passes/matmul/recognize_contractions.h"
#include "passes/simplify/invert_permutations.h"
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
      {"gathers for scatters by permutations",
       [](const Trace& trace, const Options&) { return invert_permutations(trace); }},
      {"planning of scatters", plan_scatters},
      {"splitting of sliced matmuls", split_sliced_matmuls},
      {"sums of matmuls", join_sums_of_matmuls},
      {"thin matmuls of widened operands", narrow_widened_matmuls},
      {"splitting of large ops", split_large_ops},
      {"placement of updates", on_enabled_devices<loops::place_updates>},
      {"sorting of embedding gradients", sort_embedding_gradients},
      {"matmuls with packed weights", multiply_packed_weights},
      {"cuBLASLt's epilogues", fold_library_epilogues},
  };
  return kPasses;
}

}  // namespace fulmen::fusion
