// Transposes a matrix of codes. On a GPU it absorbs the pointwise kernel that computes them.
#include <algorithm>

#include "kernels/cuda_writer.h"
#include "kernels/template.h"
#include "ops/precision/quantize.h"

namespace fulmen::kernels {
namespace {

using loops::axis;
using loops::Instruction;
using loops::kKeptAxis;

constexpr int64_t kTileSide = 64;
constexpr int64_t kTilePitch = 72;

// A block takes a square tile, which `fill` stores in shared memory with padded rows.
struct Transpose final : CudaInstance {
  Window result;
  Hook fill;

  void fields(Fields& f) override { f(result, fill); }

  void write(CudaWriter& out) const override {
    int64_t tiles = product(result.sizes).value() / (kTileSide * kTileSide);
    out.include("kernels/movement/cuda_transpose.inc");
    out.source.tasks = tiles;
    out.begin("fulmen_transpose", kTileSide * kTileSide / 16);  // A thread transposes four bytes by four.
    int64_t turns = out.blocks_of(fill).value() / tiles;
    out.line("__shared__ __align__(16) u8 tile[", kTileSide * kTilePitch, "];");
    out.line("fm_await_inputs();");
    out.line("#pragma unroll");
    out.open("for (i32 turn = 0; turn < ", turns, "; ++turn)");
    out.write_hook(fill, {.block = cat("(blockIdx.x * ", turns, " + turn)")});
    out.close();
    out.line("__syncthreads();");
    out.line("fm_store_transposed<", kTileSide, ", ", kTilePitch, ", ", result.sizes[1], ", ", result.sizes[0],
             ">(tile, ", out.pointer(result), ");");
    out.finish();
  }
};

// The loops that copy the op's operand, or else that do the op's work.
Launch copying_loops(const Site& site, bool transposes) {
  const Launch& launch = site.launch();
  Trace single{.inputs = launch.arguments,
               .ops = {launch.body.begin(), launch.body.end() - 1},
               .next_name = site.trace.next_name};
  Builder b(single);
  const Value& codes = site.op().args[0].tensor();
  Value source = transposes ? ops::transpose(b.at(site.op()), codes, 0, 1) : codes;
  Op copy = b.at(site.op()).draft(prims::kCopy, {source, contiguous_strides(source.sizes())});
  single.outputs = copy.results = transposes ? launch.results : Values{b.new_value(codes.type())};
  b.append(std::move(copy));
  Graph graph(single, [](Device) { return true; });
  std::vector<int> anchors = {graph.find(single.outputs[0])};
  return loops_launch(graph, anchors, loops::lower(graph, anchors));
}

bool fits_tiles(const Value& codes) {
  auto is_whole = [](const Expr& size) { return size.is_constant() && size != 0 && size.value() % kTileSide == 0; };
  return codes.device().is_cuda() && std::ranges::all_of(codes.sizes(), is_whole);
}

// The instruction of a pointwise kernel that stores a result, if it does so in the order of its loop.
int store_in_order(const Launch& launch, const Value& result) {
  const loops::Program& program = launch.program;
  if (!launch.can_be_hook() || program.reduced != 1 || program.kept != result.numel() || !launch.destinations.empty())
    return kNone;
  auto store = std::ranges::find_if(program.instructions, [&](const Instruction& x) {
    return x.kind == Instruction::kStore && x.buffer == launch.buffer_of(result) && x.mask == kNone &&
           x.index == axis(kKeptAxis, program.kept);
  });
  return store == program.instructions.end() ? kNone : static_cast<int>(store - program.instructions.begin());
}

// Has the hook go tile by tile, and store into the tile as well or instead.
void store_in_tiles(Hook& hook, int store, int64_t columns) {
  loops::Program& program = hook.program;
  Expr i = axis(kKeptAxis, program.kept);
  Expr tile = floor_div(i, kTileSide * kTileSide);
  Expr down = floor_mod(floor_div(i, kTileSide), kTileSide);
  Expr across = floor_mod(i, kTileSide);
  Expr row = floor_div(tile, columns / kTileSide) * kTileSide + down;
  Expr column = floor_mod(tile, columns / kTileSide) * kTileSide + across;
  for (Instruction& instruction : program.instructions)
    instruction.index = substitute(instruction.index, i, row * columns + column);
  Instruction into_tile = program.instructions[store];
  into_tile.index = down * kTilePitch + across;
  if (hook.buffers[into_tile.buffer] == kNone) {
    program.instructions[store] = into_tile;
  } else {
    program.buffers.push_back(program.buffers[into_tile.buffer]);
    into_tile.buffer = static_cast<int>(hook.buffers.size());
    hook.buffers.push_back(kNone);
    hook.handed.emplace_back();
    program.instructions.push_back(into_tile);
  }
  hook.handed[into_tile.buffer] = "tile";
}

Launch tiled(const Site& site, const Launch& maker, const Value& codes, bool is_hidden) {
  Launch launch = join_launches({&maker, &site.launch()}, is_hidden ? ValueSet{codes} : ValueSet{});
  auto kernel = std::make_shared<Transpose>();
  kernel->result = window_of(launch, site.graph, site.op().result());
  kernel->fill = hook_of(launch, maker, Hook::kGrid);
  store_in_tiles(kernel->fill, store_in_order(maker, codes), site.op().result().size(0).value());
  launch.instance = kernel;
  return launch;
}

Launch tiled_copy(const Site& site) {
  Launch copy = copying_loops(site, false);
  copy.body.clear();
  return tiled(site, copy, copy.results[0], true);
}

std::optional<Candidate> absorbing_maker(const Site& site) {
  const Value& root = site.launch().arguments[0];
  size_t maker = site.position;
  while (maker > 0 && std::ranges::count(site.launches[maker].results, root) == 0) --maker;
  if (root.numel() != site.op().result().numel() || std::ranges::count(site.launches[maker].results, root) == 0 ||
      store_in_order(site.launches[maker], root) == kNone) {
    return std::nullopt;
  }
  Candidate candidate = site.absorbing({maker});
  candidate.configuration = "tiles-with-producer";
  candidate.place = maker;
  candidate.build = [&site, maker, root] {
    return tiled(site, site.launches[maker], root, site.readers.at(root) == 1);
  };
  return candidate;
}

struct TransposeTemplate final : Template {
  TransposeTemplate() : Template("transpose", kKernel) {}

  bool handles(const Op& op) const override { return op.is(ops::kTransposeCodes); }

  // Each of these is at least as fast as the next.
  Answer propose(const Site& site) const override {
    Candidates all;
    if (fits_tiles(site.op().args[0].tensor())) {
      if (std::optional<Candidate> fused = absorbing_maker(site)) all.push_back(std::move(*fused));
      all.push_back(
          {.configuration = "tiles", .time = site.kernel_time(), .build = [&site] { return tiled_copy(site); }});
    }
    all.push_back(
        {.configuration = "loops", .time = site.kernel_time(), .build = [&site] { return copying_loops(site, true); }});
    return all;
  }
};

}  // namespace

const Template& transpose_template() {
  static const TransposeTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels
