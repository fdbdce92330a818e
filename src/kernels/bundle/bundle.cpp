#include "kernels/bundle/bundle.h"

#include <algorithm>

#include "kernels/cuda_writer.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kThreads = 128;
constexpr int64_t kThreadsOfColumns = 256;
constexpr int64_t kLongRow = 1024;
constexpr int64_t kThreadsOfLongRow = 512;
constexpr int64_t kMostLanes = 8;
constexpr int64_t kScratchOfRows = 32;

bool reduces_columns(const Hook& member) { return member.program.reduced != 1 && !member.program.rows_are_contiguous; }

struct BundleKernel final : CudaInstance {
  std::vector<Hook> members;

  void fields(Fields& f) override { f(members); }

  void write(CudaWriter& out) const override {
    auto has_long_rows = [](const Hook& member) { return member.program.reduced.value() > kLongRow; };
    bool has_columns = std::ranges::any_of(members, reduces_columns);
    int64_t threads = has_columns ? kThreadsOfColumns : kThreads;
    out.begin("fulmen_bundle", std::ranges::any_of(members, has_long_rows) ? kThreadsOfLongRow : threads);
    out.line("__shared__ u64 scratch[", has_columns ? out.source.threads * kMostLanes : kScratchOfRows, "];");
    out.open("if (blockIdx.x == 0)");
    for (const Hook& member : members) out.prefetch_arguments(member);
    out.close();
    out.line("fm_await_inputs();");
    Expr& blocks = out.source.tasks;
    for (const Hook& member : members) {
      std::string block = cat("(blockIdx.x - ", out.number(blocks), ")");
      blocks = blocks + out.blocks_of(member);
      out.open(&member == members.data() ? "" : "else ", "if (blockIdx.x < ", out.number(blocks), ")");
      out.write_hook(member, {.block = block, .has_scratch = true});
      out.close();
    }
    out.finish();
  }
};

}  // namespace

Launch bundle(std::span<const Launch* const> members) {
  Launch joined = join_launches({members.begin(), members.end()});
  auto kernel = std::make_shared<BundleKernel>();
  for (const Launch* member : members) kernel->members.push_back(hook_of(joined, *member, Hook::kGrid));
  // Their blocks take longest, so they start first.
  std::stable_partition(kernel->members.begin(), kernel->members.end(), reduces_columns);
  joined.instance = kernel;
  return joined;
}

}  // namespace fulmen::kernels
