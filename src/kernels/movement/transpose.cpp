#include "kernels/movement/transpose.h"

#include <algorithm>

#include "ops/precision/quantize.h"

namespace fulmen::fusion {
namespace {

// The ordinary kernel that copies the launch's operand, or else that does the launch's work.
Launch copying_kernel(const Launch& launch, const Trace& trace, bool transposes) {
  Trace single{
      .inputs = launch.arguments, .ops = {launch.body.begin(), launch.body.end() - 1}, .next_name = trace.next_name};
  Builder b(single);
  const Value& codes = launch.op->args[0].tensor();
  Value source = transposes ? ops::transpose(b.at(*launch.op), codes, 0, 1) : codes;
  Op copy = b.at(*launch.op).draft(prims::kCopy, {source, contiguous_strides(source.sizes())});
  single.outputs = copy.results = transposes ? launch.results : Values{b.new_value(codes.type())};
  b.append(std::move(copy));
  return std::move(list_launches(single, Graph(single, [](Device) { return true; }))[0]);
}

bool fits_tiles(const Value& codes) {
  auto is_whole = [](const Expr& size) { return size.is_constant() && size != 0 && size.value() % kTileSide == 0; };
  return codes.device().is_cuda() && std::ranges::all_of(codes.sizes(), is_whole);
}

// The instruction of a pointwise kernel that stores a result, if it does so in the order of its loop.
int store_in_order(const Launch& launch, const Value& result) {
  const Program& program = launch.program;
  if (!launch.can_be_part() || program.reduced != 1 || program.kept != result.numel() || !launch.destinations.empty())
    return kNone;
  auto buffer = std::ssize(launch.arguments) + (std::ranges::find(launch.results, result) - launch.results.begin());
  auto store = std::ranges::find_if(program.instructions, [&](const Instruction& x) {
    return x.kind == Instruction::kStore && x.buffer == buffer && x.mask == kNone &&
           x.index == axis(kKeptAxis, program.kept);
  });
  return store == program.instructions.end() ? kNone : static_cast<int>(store - program.instructions.begin());
}

// Has the part go tile by tile, and store into the tile as well or instead.
void store_in_tiles(Part& part, int store, int64_t columns) {
  Program& program = part.program;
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
  if (part.buffers[into_tile.buffer] == kNone) {
    program.instructions[store] = into_tile;
  } else {
    program.buffers.push_back(program.buffers[into_tile.buffer]);
    into_tile.buffer = static_cast<int>(part.buffers.size());
    part.buffers.push_back(kNone);
    part.windows.push_back(kNone);
    program.instructions.push_back(into_tile);
  }
  part.windows[into_tile.buffer] = kTileWindow;
}

Launch tiled_kernel(const Launch& maker, const Value& codes, bool is_hidden, const Launch& launch, const Graph& graph) {
  Launch joined = join_launches(Program::kTranspose, {&maker, &launch}, is_hidden ? ValueSet{codes} : ValueSet{});
  const Node& result = graph[graph.find(launch.results[0])];
  joined.program.windows = {Window(), window_of(joined, result, result)};
  store_in_tiles(joined.program.parts.emplace_back(part_of(joined, maker, Part::kIndependent)),
                 store_in_order(maker, codes), result.sizes[0].value());
  return joined;
}

}  // namespace

void fuse_transposes(Launches& launches, const Trace& trace, const Graph& graph,
                     const std::function<bool(Device)>& enabled) {
  auto is_wanted = [&](const Launch& launch) {
    return launch.op != nullptr && launch.op->is(ops::kTransposeCodes) && enabled(launch.results[0].device());
  };
  if (std::ranges::none_of(launches, is_wanted)) return;
  ValueMap<int> readers;
  ValueMap<Launch*> made_by;
  for (Launch& launch : launches) {
    for (const Value& argument : launch.arguments) ++readers[argument];
    for (const Value& result : launch.results) made_by[result] = &launch;
  }
  for (const Value& output : trace.outputs) ++readers[graph[graph[graph.find(output)].root].value];

  for (Launch& launch : launches) {
    if (!is_wanted(launch)) continue;
    const Value& codes = launch.op->args[0].tensor();
    const Value& root = launch.arguments[0];
    Launch* maker = made_by[root];
    if (!fits_tiles(codes)) {
      launch = copying_kernel(launch, trace, true);
    } else if (maker != nullptr && root.numel() == codes.numel() && store_in_order(*maker, root) != kNone) {
      *maker = tiled_kernel(*maker, root, readers[root] == 1, launch, graph);
      launch = {};
    } else {
      Launch copy = copying_kernel(launch, trace, false);
      copy.body.clear();
      launch = tiled_kernel(copy, copy.results[0], true, launch, graph);
    }
  }
  drop_joined(launches);
}

}  // namespace fulmen::fusion
