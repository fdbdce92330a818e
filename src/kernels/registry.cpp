#include "kernels/template.h"

namespace fulmen::kernels {

// Declares the function that a template's folder defines, and appends what it gives.
#define FULMEN_TEMPLATE(function) \
  const Template& function();     \
  all.push_back(&function())

// An op is decided in the turn of the first that handles it, so earlier ones have first pick of the neighbours.
const std::vector<const Template*>& registered_templates() {
  static const std::vector<const Template*> kAll = [] {
    std::vector<const Template*> all;
    FULMEN_TEMPLATE(decode_attention_template);
    FULMEN_TEMPLATE(tiled_attention_template);
    FULMEN_TEMPLATE(flash_attention_template);
    FULMEN_TEMPLATE(cpu_attention_template);
    FULMEN_TEMPLATE(cudnn_attention_template);
    FULMEN_TEMPLATE(pytorch_attention_template);
    FULMEN_TEMPLATE(unpack_template);
    FULMEN_TEMPLATE(sum_rows_template);
    FULMEN_TEMPLATE(transpose_template);
    FULMEN_TEMPLATE(top_k_template);
    FULMEN_TEMPLATE(depthwise_template);
    FULMEN_TEMPLATE(pytorch_depthwise_template);
    FULMEN_TEMPLATE(unfold_template);
    FULMEN_TEMPLATE(small_matmul_template);
    FULMEN_TEMPLATE(short_hopper_matmul_template);
    FULMEN_TEMPLATE(warpgroup_matmul_template);
    FULMEN_TEMPLATE(hopper_matmul_template);
    FULMEN_TEMPLATE(hopper_convolution_template);
    FULMEN_TEMPLATE(cudnn_convolution_template);
    FULMEN_TEMPLATE(small_cpu_matmul_template);
    FULMEN_TEMPLATE(blocked_matmul_template);
    FULMEN_TEMPLATE(cublaslt_matmul_template);
    FULMEN_TEMPLATE(pytorch_matmul_template);
    return all;
  }();
  return kAll;
}

}  // namespace fulmen::kernels
