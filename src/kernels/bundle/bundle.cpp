#include "kernels/bundle/bundle.h"

#include <algorithm>
#include "kernels/cuda_writer.h"

namespace fulmen::kernels {
namespace {

// A larger kernel takes longer than its launch.
constexpr int64_t kMaxElements = 1 << 18;

// These bound the size of a bundle's code and of its parameters.
constexpr size_t kMaxInstructions = 600;
constexpr size_t kMaxBuffers = 192;

constexpr int64_t kThreads = 128;
constexpr int64_t kLongRow = 1024;
constexpr int64_t kThreadsOfLongRow = 512;

struct BundleKernel final : CudaInstance {
  std::vector<Hook> members;

  void fields(Fields& f) override { f(members); }

  void write(CudaWriter& out) const override {
    auto has_long_rows = [](const Hook& member) { return member.program.reduced.value() > kLongRow; };
    out.begin("fulmen_bundle", std::ranges::any_of(members, has_long_rows) ? kThreadsOfLongRow : kThreads);
    out.open("if (blockIdx.x == 0)");
    for (const Hook& member : members) out.prefetch_arguments(member);
    out.close();
    out.line("fm_await_inputs();");
    Expr& blocks = out.source.tasks;
    for (const Hook& member : members) {
      std::string block = cat("(blockIdx.x - ", out.number(blocks), ")");
      blocks = blocks + out.blocks_of(member);
      out.open(&member == members.data() ? "" : "else ", "if (blockIdx.x < ", out.number(blocks), ")");
      out.write_hook(member, {.block = block});
      out.close();
    }
    out.finish();
  }
};

struct Bundle {
  std::vector<size_t> members;  // It runs in the place of the first.
  size_t instructions = 0;
  size_t buffers = 0;
};

bool can_join(const Launches& launches, const Bundle& bundle, size_t position) {
  const Launch& launch = launches[position];
  size_t first = bundle.members[0];
  if (position - bundle.members.back() > kReach || launch.program.device != launches[first].program.device ||
      bundle.instructions + launch.program.instructions.size() > kMaxInstructions ||
      bundle.buffers + launch.program.buffers.size() > kMaxBuffers) {
    return false;
  }
  for (size_t between = first; between < position; ++between) {
    if (launch.needs(launches[between])) return false;
  }
  return true;
}

}  // namespace

void bundle_small_kernels(Launches& launches) {
  std::vector<Bundle> bundles;
  for (size_t position = 0; position < launches.size(); ++position) {
    const loops::Program& program = launches[position].program;
    if (!launches[position].can_be_hook() || guess(program.kept * program.reduced) > kMaxElements) continue;
    if (bundles.empty() || !can_join(launches, bundles.back(), position)) bundles.emplace_back();
    bundles.back().members.push_back(position);
    bundles.back().instructions += program.instructions.size();
    bundles.back().buffers += program.buffers.size();
  }
  // Even a bundle of one gains, since a template's kernel starts while the one before it runs.
  for (const Bundle& bundle : bundles) {
    std::vector<const Launch*> members;
    members.reserve(bundle.members.size());
    for (size_t position : bundle.members) members.push_back(&launches[position]);
    Launch joined = join_launches(members);
    auto kernel = std::make_shared<BundleKernel>();
    for (const Launch* member : members) kernel->members.push_back(hook_of(joined, *member, Hook::kGrid));
    joined.instance = kernel;
    for (size_t position : bundle.members) launches[position] = {};
    launches[bundle.members[0]] = std::move(joined);
  }
  drop_joined(launches);
}

}  // namespace fulmen::kernels
