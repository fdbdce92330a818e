#include "runtime/footprint.h"

#include <algorithm>

#include "fusion/kernel.h"
#include "passes/aliases.h"

namespace fulmen {
namespace {

int64_t allocated_bytes(const Value& value) {
  int64_t elements = 1;
  for (int dim = 0; dim < value.rank(); ++dim) {
    int64_t size = value.size(dim).estimate();
    if (size <= 0) return 0;
    elements += (size - 1) * value.strides()[dim].estimate();
  }
  return elements * item_size(value.dtype());
}

// The argument whose memory an op gives back as this result, if any.
Value overwritten_argument(const Op& op, size_t result) {
  if (!op.is(Family::kFusion)) return op.has(kWrites) ? op.args[0].tensor() : Value();
  int argument = fusion::fusion_of(op).destinations[result];
  return argument == loops::kNone ? Value() : op.args.tensors()[argument];
}

// Values are matched by name, which is all that the segments of a call have in common.
class Lifetimes {
 public:
  void add(const Trace& trace) {
    for (const Value& input : trace.inputs) {
      if (!buffer_of_.contains(input.name())) allocate(input, cat("input ", input.name())).is_kept = true;
    }
    Aliases aliases(trace);
    for (const OpRef& op : trace.ops) {
      ++step_;
      for (const Value& operand : op->args.tensors()) use(operand);
      for (size_t i = 0; i < op->results.size(); ++i) {
        const Value& result = op->results[i];
        Value root = overwritten_argument(*op, i);
        if (!root) root = aliases.root(result);
        std::string callee = op->label.empty() ? op->info->name : op->label;
        if (!buffer_of_.contains(root.name())) allocate(root, cat(result.name(), " = ", callee));
        size_t buffer = buffer_of_[root.name()];
        buffer_of_[result.name()] = buffer;
      }
    }
    for (const Value& output : trace.outputs) use(output).is_kept = true;
  }

  MemoryEstimate estimate() const {
    std::vector<std::tuple<int, bool, const Buffer*>> events;
    for (const Buffer& buffer : buffers_) {
      events.emplace_back(buffer.first, false, &buffer);
      if (!buffer.is_kept) events.emplace_back(buffer.last, true, &buffer);
    }
    std::ranges::sort(events);
    MemoryEstimate estimate;
    int64_t held = 0;
    for (const auto& [step, is_freed, buffer] : events) {
      int64_t change = is_freed ? -buffer->bytes : buffer->bytes;
      estimate.changes.emplace_back(is_freed ? cat("del ", buffer->name) : buffer->statement, change);
      estimate.peak = std::max(estimate.peak, held += change);
    }
    return estimate;
  }

 private:
  struct Buffer {
    std::string name, statement;
    int64_t bytes;
    int first, last;
    bool is_kept = false;
  };

  Buffer& allocate(const Value& value, std::string statement) {
    buffer_of_[value.name()] = buffers_.size();
    return buffers_.emplace_back(Buffer{value.name(), std::move(statement), allocated_bytes(value), step_, step_});
  }

  Buffer& use(const Value& value) {
    Buffer& buffer = buffers_[buffer_of_.at(value.name())];
    buffer.last = step_;
    return buffer;
  }

  std::vector<Buffer> buffers_;
  std::unordered_map<std::string, size_t> buffer_of_;
  int step_ = 0;
};

}  // namespace

MemoryEstimate estimate_memory(const std::vector<const Trace*>& segments) {
  Lifetimes lifetimes;
  for (const Trace* segment : segments) lifetimes.add(*segment);
  return lifetimes.estimate();
}

std::vector<std::optional<int64_t>> accessed_elements(const Op& fusion, std::span<const int64_t> numbers) {
  const loops::Program& program = fusion::fusion_of(fusion).program;
  if (fusion::fusion_of(fusion).instance != nullptr) return std::vector<std::optional<int64_t>>(program.buffers.size());
  Numbers parameters;
  for (const Expr& value : fusion::fusion_of(fusion).parameter_values) parameters.push_back(evaluate(value, numbers));
  int64_t iterations = evaluate(program.kept, parameters) * evaluate(program.reduced, parameters);
  std::vector<std::optional<int64_t>> counts(program.buffers.size(), 0);
  for (const loops::Instruction& instruction : program.instructions) {
    if (instruction.is_access() || instruction.kind == loops::Instruction::kFold)
      counts[instruction.buffer] = counts[instruction.buffer].value_or(0) + iterations;
  }
  return counts;
}

}  // namespace fulmen
