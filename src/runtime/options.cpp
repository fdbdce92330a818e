#include "runtime/options.h"

#include <algorithm>
#include <sstream>

#include "runtime/kernels/cublaslt.h"
#include "runtime/kernels/cuda_driver.h"
#include "runtime/kernels/disk_cache.h"
#include "runtime/kernels/files.h"
#include "runtime/kernels/nvrtc.h"
#include "runtime/kernels/processor.h"

namespace fulmen {
namespace {

using kernels::Gpu;
using kernels::Options;
using kernels::Template;

constexpr int kFirstNvrtcWithWgmma = 1203;
constexpr int kLastWithoutOwnInstructions = 89;

// None if the variable is not set.
std::optional<bool> chooses_fulmen(const char* variable) {
  std::string chosen = kernels::environment(variable);
  if (chosen.empty()) return std::nullopt;
  if (chosen == "fulmen" || chosen == "torch") return chosen == "fulmen";
  throw std::invalid_argument(cat(variable, " must be 'fulmen' or 'torch', not ", python_string(chosen)));
}

// What both can do.
Gpu common(Gpu gpu, const Gpu& other) {
  gpu.architecture = std::min(gpu.architecture, other.architecture);
  gpu.shared_bytes = std::min(gpu.shared_bytes, other.shared_bytes);
  for (bool Gpu::*has : {&Gpu::has_mma, &Gpu::has_wgmma, &Gpu::has_tma, &Gpu::has_clusters, &Gpu::has_dependent_launch,
                         &Gpu::has_vector_atomics})
    gpu.*has &= other.*has;
  return gpu;
}

Gpu within_target(const Gpu& gpu) {
  std::string target = kernels::environment("FULMEN_TARGET");
  return target.empty() ? gpu : common(gpu, kernels::named_gpu(target, "FULMEN_TARGET"));
}

// `entry` is "name", "name:configuration" or "-name".
void override_template(Options& options, std::string_view entry) {
  bool is_forbidden = entry.starts_with('-');
  size_t colon = is_forbidden ? entry.size() : std::min(entry.find(':'), entry.size());
  std::string name(entry.substr(0, colon).substr(is_forbidden ? 1 : 0));
  const std::vector<const Template*>& all = kernels::registered_templates();
  if (std::ranges::count(all, name, &Template::name) == 0) {
    throw std::invalid_argument(cat("FULMEN_TEMPLATES names ", python_string(name), ", which is none of ",
                                    join(all, ", ", [](const Template* each) { return each->name; })));
  }
  if (is_forbidden) {
    std::erase_if(options.templates, [&](const Template* each) { return each->name == name; });
  } else {
    options.forced[name] = entry.substr(std::min(colon + 1, entry.size()));
  }
}

void apply_shorthands(Options& options) {
  kernels::Cpu& cpu = options.target.cpu;
  if (std::optional<bool> is_ours = chooses_fulmen("FULMEN_CPU_PRODUCTS")) {
    if (*is_ours) cpu = {.cores = 1, .vector_bits = 512};
    cpu.has_tuned_blas = !*is_ours;
  }
  if (std::optional<bool> is_ours = chooses_fulmen("FULMEN_CPU_ATTENTION")) {
    if (*is_ours) cpu.vector_bits = std::max(cpu.vector_bits, 256);
    if (!*is_ours) override_template(options, "-cpu_attention");
  }
  if (std::optional<bool> is_ours = chooses_fulmen("FULMEN_GPU_MATMUL")) {
    override_template(options, *is_ours ? "hopper_matmul" : "-hopper_matmul");
    if (!*is_ours) override_template(options, "-short_hopper_matmul");
  }
}

}  // namespace

// Later GPUs than sm_89 have instructions of their own, and count as sm_89 if they differ or NVRTC is too old.
Gpu query_gpu() {
  static const std::vector<Gpu> kAll = kernels::all_gpus();  // The driver is slow to tell a clock rate.
  if (kAll.empty() || !kernels::has_nvrtc()) return {};
  Gpu gpu = std::ranges::min(kAll, {}, &Gpu::multiprocessors);
  for (const Gpu& other : kAll) gpu = common(gpu, other);
  bool are_alike = std::ranges::count(kAll, gpu.architecture, &Gpu::architecture) == std::ssize(kAll);
  if (gpu.architecture > kLastWithoutOwnInstructions &&
      (!are_alike || kernels::nvrtc_version_and_path().first < kFirstNvrtcWithWgmma)) {
    gpu = common(gpu, kernels::typical_gpu(kLastWithoutOwnInstructions));
  }
  // Its epilogues and algorithms have been measured to gain only where there is wgmma.
  gpu.has_cublaslt =
      chooses_fulmen("FULMEN_GPU_PRODUCTS").value_or(within_target(gpu).has_wgmma) && kernels::has_cublaslt();
  return gpu;
}

Options read_options(Gpu gpu) {
  Options options{.target = {within_target(gpu), kernels::this_processor()}};
  apply_shorthands(options);
  std::istringstream entries(kernels::environment("FULMEN_TEMPLATES"));
  for (std::string entry; std::getline(entries, entry, ',');) override_template(options, entry);
  return options;
}

void check_settings() {
  kernels::cache_limit();
  chooses_fulmen("FULMEN_GPU_PRODUCTS");
  read_options();
}

}  // namespace fulmen
