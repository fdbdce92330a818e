#pragma once

#include <string_view>

// The text of the files in preludes/, which the build embeds.
namespace fulmen::codegen::preludes {

std::string_view common();
std::string_view copies();
std::string_view cpu();
std::string_view cpu_attention();
std::string_view cpu_blocked_products();
std::string_view cpu_blocks();
std::string_view cpu_math();
std::string_view cpu_packed();
std::string_view cpu_powers();
std::string_view cpu_products();
std::string_view cpu_trigonometry();
std::string_view cuda();
std::string_view cuda_attention();
std::string_view cuda_compound();
std::string_view cuda_matmul();
std::string_view cuda_packed();
std::string_view cuda_products();
std::string_view cuda_sum_rows();
std::string_view cuda_tile_order();
std::string_view cuda_tiled_attention();
std::string_view cuda_tma();
std::string_view cuda_transpose();
std::string_view cuda_warpgroup_packed();
std::string_view cuda_warpgroup_products();
std::string_view cuda_wgmma();
std::string_view formats();

}  // namespace fulmen::codegen::preludes
