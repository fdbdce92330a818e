#include "fusion/overwrite.h"

#include <algorithm>

#include "fusion/launches.h"
#include "ops/matmul.h"
#include "passes/aliases.h"
#include "passes/autodiff/inline_backward.h"

namespace fulmen::fusion {
namespace {

using namespace kernels;
using namespace loops;

// Whether it visits each element of its results once, and cannot fail.
bool is_pointwise(const Launch& launch) {
  const Program& program = launch.program;
  return launch.is_loops() && program.reduced == 1 && program.faults.empty() &&
         std::ranges::all_of(launch.results, [&](const Value& result) { return result.numel() == program.kept; });
}

bool has_new_results(const Op& op) {
  return op.is(ops::kMatmul) || (op.info->target.starts_with("aten::") && !op.has(kWrites | kAliases));
}

bool has_same_places(const Value& a, const Value& b) {
  return a.dtype() == b.dtype() && a.device() == b.device() && a.sizes() == b.sizes() &&
         same_layout(a.type(), b.type());
}

// False unless each element of `old` is read only by the iteration that replaces it, and beforehand.
// The kernel then reads it through the result, so that its buffers never overlap.
bool store_into(Launch& launch, const Value& result, const Value& old) {
  std::vector<Instruction>& instructions = launch.program.instructions;
  auto source = static_cast<int>(std::ranges::find(launch.arguments, old) - launch.arguments.begin());
  auto target = static_cast<int>(std::ranges::find(launch.results, result) - launch.results.begin() +
                                 std::ssize(launch.arguments));
  auto store = std::ranges::find_if(instructions, [&](const Instruction& instruction) {
    return instruction.kind == Instruction::kStore && instruction.buffer == target;
  });
  if (store == instructions.end() || !has_same_places(result, old)) return false;
  if (launch.reads(old)) {
    auto reads_old = [&](const Instruction& load) { return load.kind == Instruction::kLoad && load.buffer == source; };
    for (auto load = instructions.begin(); load != instructions.end(); ++load) {
      if (reads_old(*load) && (load > store || load->index != store->index || load->mask != kNone)) return false;
    }
    for (Instruction& load : instructions) load.buffer = reads_old(load) ? target : load.buffer;
  }
  launch.program.buffers[target].is_in_place = true;
  if (!launch.reads(old)) add_unread_argument(launch, old);
  launch.destinations[result] = old;
  return true;
}

class Overwriter {
 public:
  Overwriter(Launches& launches, const Launches& writes, const Trace& trace) : launches_(launches), aliases_(trace) {
    for (const Value& output : trace.outputs) returned_.insert(aliases_.root(output));
    needed_at_end_ = returned_;
    for (const Launch& write : writes) {
      const Value& input = write.op->args[0].tensor();
      const Value& contents = write.op->args[1].tensor();
      needed_at_end_.insert(aliases_.root(contents));
      occupants_[input] = homes_[input] = input;
      if (has_same_places(input, contents) && !returned_.contains(contents)) written_to_.emplace(contents, input);
    }
  }

  void run() {
    move_updates_to_end();
    for (size_t position = 0; position < launches_.size(); ++position) note(position);
    for (size_t position = 0; position < launches_.size(); ++position) {
      if (!is_pointwise(launches_[position]) || !launches_[position].destinations.empty()) continue;
      for (const Value& result : launches_[position].results) place(position, result);
    }
  }

  bool has_done(const Op& write) const { return occupants_.at(write.args[0].tensor()) == write.args[1].tensor(); }

 private:
  void move_updates_to_end() {
    ValueSet read_earlier;
    for (auto launch = launches_.rbegin(); launch != launches_.rend(); ++launch) {
      auto is_read = [&](const Value& result) { return read_earlier.contains(result); };
      auto is_written = [&](const Value& result) { return written_to_.contains(result); };
      launch->is_final = is_pointwise(*launch) && launch->destinations.empty() &&
                         std::ranges::none_of(launch->results, is_read) &&
                         std::ranges::any_of(launch->results, is_written);
      if (!launch->is_final) read_earlier.insert(launch->arguments.begin(), launch->arguments.end());
    }
    std::stable_partition(launches_.begin(), launches_.end(), [](const Launch& launch) { return !launch.is_final; });
  }

  void note(size_t position) {
    const Launch& launch = launches_[position];
    for (const Value& argument : launch.arguments) {
      last_reader_[aliases_.root(argument)] = position;
      if (launch.op != nullptr && launch.op->is(kEndBackward)) gradients_.insert(argument);
    }
    bool allocates =
        launch.op == nullptr ? launch.destinations.empty() && !launch.is_final : has_new_results(*launch.op);
    if (allocates) temporaries_.insert(launch.results.begin(), launch.results.end());
  }

  void place(size_t position, const Value& result) {
    Launch& launch = launches_[position];
    if (auto input = written_to_.find(result); launch.is_final && input != written_to_.end()) {
      replace(position, result, occupants_.at(input->second));
      return;
    }
    // What a final kernel gives besides, such as a clipped gradient, takes the place of something that it uses up.
    auto takes_place_of = [&](const Value& argument) {
      bool is_suitable = launch.is_final ? temporaries_.contains(argument) && !homes_.contains(argument)
                                         : gradients_.contains(result) && may_live_in(result, argument);
      return is_suitable && replace(position, result, argument);
    };
    for (const Value& argument : Values(launch.arguments)) {
      if (takes_place_of(argument)) return;
    }
  }

  // Whether the input that holds `old` is not written again while `value` is needed.
  bool may_live_in(const Value& value, const Value& old) const {
    auto home = homes_.find(old);
    if (home == homes_.end() || returned_.contains(value)) return false;
    auto input = written_to_.find(value);
    return !needed_at_end_.contains(value) || (input != written_to_.end() && input->second == home->second);
  }

  bool replace(size_t position, const Value& result, Value old) {
    Launch& launch = launches_[position];
    auto is_other_alias = [&](const Value& argument) { return argument != old && aliases_.root(argument) == old; };
    // The caller would get `old`'s tensor, with its strides for dimensions of size 1.
    if (returned_.contains(result) && result.strides() != old.strides()) return false;
    if (needed_at_end_.contains(old) || last_reader_[old] > position ||
        std::ranges::any_of(launch.arguments, is_other_alias) || !store_into(launch, result, old)) {
      return false;
    }
    needed_at_end_.insert(old);  // So that no other result takes its place too.
    if (auto home = homes_.find(old); home != homes_.end()) {
      Value input = home->second;
      occupants_[input] = result;
      homes_[result] = input;
    }
    return true;
  }

  Launches& launches_;
  Aliases aliases_;
  ValueSet needed_at_end_;
  ValueSet returned_;
  ValueSet gradients_;
  ValueSet temporaries_;
  ValueMap<Value> written_to_;
  ValueMap<Value> occupants_;  // What is in the memory of each written input so far,
  ValueMap<Value> homes_;      // and the other way round.
  ValueMap<size_t> last_reader_;
};

}  // namespace

void overwrite_inputs(Launches& launches, Launches& writes, const Trace& trace) {
  if (writes.empty()) return;
  Overwriter overwriter(launches, writes, trace);
  overwriter.run();
  std::erase_if(writes, [&](const Launch& write) { return overwriter.has_done(*write.op); });
}

}  // namespace fulmen::fusion
