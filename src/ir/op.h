#pragma once

#include "base/source_line.h"
#include "ir/arg.h"

namespace fulmen {

class Builder;
struct Op;
struct Backward;

enum class Family : uint8_t {
  kElementwise,  // A primitive computed element by element from `OpInfo::scalar`.
  kView,         // A primitive that shows its first argument's memory in another way.
  kMovement,     // A primitive that makes or rearranges elements: full, iota, cat, update_slice, gather.
  kReduction,    // A primitive that combines elements with `OpInfo::scalar`.
  kLibrary,      // Run whole, by PyTorch or an executor.
  kComposite,    // Defined by the ops of its body.
  kFusion,       // One generated kernel, which computes the ops of its body.
};

enum Effect : uint8_t {
  kRandom = 1,    // Draws from a generator: never merged, dropped, repeated or reordered.
  kWrites = 2,    // Writes to its first argument, and a result is that argument. A fusion lists its own.
  kAliases = 4,   // Its results share memory with its first argument, in a way that only PyTorch knows.
  kExternal = 8,  // Does something besides giving results, such as checking its input.
};

// The one record that defines an op. Records live as long as the process.
struct OpInfo {
  std::string module;  // With `name`, how a trace spells it: `ltorch.linear`, `prims.add`.
  std::string name;
  std::string target;  // The PyTorch operator that runs it, such as `aten::add.Tensor`. Empty for primitives.
  Family family = Family::kLibrary;
  uint8_t effects = 0;

  // A known op has one of these two. Either throws Declined for arguments that it leaves to PyTorch.
  std::function<std::vector<TensorType>(const Args&)> shape;
  std::function<Values(Builder&, const Args&)> decompose;

  // Without a rule, a composite is differentiated through its body and a library op by PyTorch's formula.
  std::function<void(Backward&)> derivative;

  bool has_constant_extras = false;  // Only its first result has a gradient.
  bool keeps_host_scalar = false;    // On a GPU, it does not round an operand that is one number on the CPU.

  bool calls_first_argument = false;  // That is a user's object, and the op's label is its name.

  // For an op that works on a copy of its first argument: the same op without the copy.
  const OpInfo* in_place = nullptr;

  // A C++ expression over `{0}`, `{1}`, ..., in the math type of the operands, with functions from the preludes.
  std::string scalar;
  bool is_costly = false;  // Worth storing rather than computing many times.
};

// A rule's answer to arguments that are unusual or wrong. PyTorch then supplies the result type or the error.
struct Declined {};
inline void require(bool condition) {
  if (!condition) throw Declined();
}

// What an executor keeps with an op that it made.
struct Attachment {
  virtual ~Attachment() = default;
};

using OpRef = std::shared_ptr<const Op>;

struct Op {
  const OpInfo* info = nullptr;
  Args args;
  Values results;
  std::vector<OpRef> body;  // Computes the very same result values from the arguments.
  SourceLine line;
  bool no_grad = false;  // Recorded while gradients were off.
  int checkpoint = 0;    // Numbers the checkpointed region that it is in, which backward recomputes.

  // Where each result sits among the flattened returns of `info->target`. Empty if all of them are tensors.
  std::vector<int> result_positions;

  Values constant_results;  // Those that PyTorch does not differentiate.

  std::string label;  // Printed in place of the record's name, such as `cuda_fusion3`.
  std::shared_ptr<const Attachment> attachment;

  const Value& result() const { return results[0]; }
  Values results_by_position() const;  // Empty where a returned leaf is not a result.
  bool is(const OpInfo& other) const { return info == &other; }
  bool is(Family family) const { return info->family == family; }
  bool has(uint8_t effects) const { return (info->effects & effects) != 0; }

  // Whether it must run once, and in order with the others of its kind, even if nothing uses its results.
  bool is_effectful() const;
};

}  // namespace fulmen
