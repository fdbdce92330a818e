#pragma once

#include "ir/op.h"

namespace fulmen::fusion {

// The variables of index expressions, besides those that kBind instructions define.
inline constexpr const char* kKeptAxis = "i";
inline constexpr const char* kReducedAxis = "j";
inline constexpr const char* kLane = "l";

inline constexpr int kNone = -1;

// A scalar operation in the loop IR. Instructions refer to earlier ones by position.
struct Instruction {
  enum Kind : uint8_t {
    kConstant,  // `number`, which for floating types holds the bits of a double.
    kIndex,     // `index`, as an int64.
    kTest,      // `index >= 0`.
    kBind,      // Its operand, or 0 outside `mask`, as an index variable named like the instruction.
    kLoad,      // `buffer[index]`. Outside `mask` the index is meaningless, and so is the result.
    kCompute,   // `op` of its operands.
    kCheck,     // Its operand if that is in [0, number). Otherwise 0, and inside `mask` the fault `buffer`.
    kReduce,    // Its operand combined with `op` over the reduced axis.
    kStore,     // `buffer[index] = operand`.
    kFold,      // Its operand combined with `op` over `Program::folded_rows` rows, stored as one row of `buffer`.
  };

  Kind kind = kConstant;
  DType dtype = DType::kBool;  // A value of a half type is held as a float that has been rounded to it.
  const OpInfo* op = nullptr;
  std::vector<int> operands;
  Expr index;
  std::vector<int> variables;  // The kBind instructions that `index` uses.
  int mask = kNone;
  int buffer = kNone;
  int64_t number = 0;

  bool operator==(const Instruction&) const = default;

  // Every instruction that this one needs.
  std::vector<int> inputs() const;
};

struct Buffer {
  DType dtype;
  int64_t span;  // Elements from the first to the last.
  bool is_result;
};

// What a failed kCheck raises.
struct Fault {
  std::string exception;
  int64_t size;
  bool operator==(const Fault&) const = default;
};

// What one kernel computes: its instructions, for every `i` in [0, kept) and `j` in [0, reduced).
// The elements that share an `i` are a row, however they lie in memory.
struct Program {
  Device device;
  int64_t kept = 0;
  int64_t reduced = 1;
  bool rows_are_contiguous = false;  // Whether `j` rather than `i` steps through memory.
  int64_t folded_rows = 1;
  std::vector<Buffer> buffers;
  std::vector<Instruction> instructions;
  std::vector<Fault> faults;
};

// The attachment of a fusion.
struct Fusion : Attachment {
  Program program;
  std::vector<std::string> refusals;  // Why it was not merged with its neighbours.
};

const Fusion& fusion_of(const Op& op);

// A variable that runs over [0, size).
Expr axis(std::string name, int64_t size);

// The name of an instruction's value.
std::string value_name(int instruction);

// Whether each instruction depends on the reduced axis, or acts once for every position along it.
std::vector<bool> runs_in_loop(const Program& program);

// Programs that print alike are equal.
std::string print(const Program& program);

}  // namespace fulmen::fusion
