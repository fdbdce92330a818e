#pragma once

#include "ir/op.h"

namespace fulmen::loops {

// The variables of index expressions, besides those that kBind instructions define.
inline constexpr const char* kKeptAxis = "i";
inline constexpr const char* kReducedAxis = "j";
inline constexpr const char* kKeptRun = "ir";
inline constexpr const char* kReducedRun = "jr";
inline constexpr const char* kLane = "l";
inline constexpr const char* kFirstLane = "first";

inline constexpr int kNone = -1;

// A scalar operation in the loop IR. Instructions refer to earlier ones by position.
struct Instruction {
  enum Kind : uint8_t {
    kConstant,  // `number`, which for floating types holds the bits of a double.
    kScalar,    // `index`, which is made of symbols: an int64, or the bits of a double.
    kIndex,     // `index`, as an int64.
    kTest,      // `index >= 0`.
    kBind,      // Its operand, or 0 outside `mask`, as a variable in [0, index) named like the instruction.
    kLoad,      // `buffer[index]`. Outside `mask` the index is meaningless, and so is the result.
    kCompute,   // `op` of its operands.
    kCheck,     // Its operand if that is in [0, index). Otherwise 0, and inside `mask` the fault `buffer`.
    kReduce,    // Its operand combined with `op` over the reduced axis, or the constant `number` if that is empty.
    kStore,     // `buffer[index] = operand`, inside `mask`. With an `op`, it combines the two once for each element.
    kFold,      // Its operand combined with `op` over `Program::folded_rows` rows, stored as one row of `buffer`.
    kScan,      // Its operand combined with `op` over the reduced axis, as far as the current element.
    kRange,     // Runs from its first operand up to its second, which is about `number` steps. A kReduce that has it as
                // a second operand is over that range, and `Program::reduced` is then only an estimate.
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

  bool is_access() const { return kind == kLoad || kind == kStore; }
  bool is_scatter() const { return kind == kStore && op != nullptr; }

  bool computes(std::initializer_list<const OpInfo*> any) const;

  // Every instruction that this one needs.
  std::vector<int> inputs() const;
};

struct Buffer {
  DType dtype;
  Expr span;  // Elements from the first to the last. Once parameters are extracted, 0 if that varies.
  bool is_result;
  bool is_small = false;     // Much smaller than the loops, as a broadcast operand is.
  bool is_in_place = false;  // A result in the memory of an argument, which may have any alignment.
};

// What a failed kCheck raises.
struct Fault {
  std::string exception;
  Expr size;
  bool operator==(const Fault&) const = default;
};

// What one kernel computes: its instructions, for every `i` in [0, kept) and `j` in [0, reduced).
// The elements that share an `i` are a row, however they lie in memory.
struct Program {
  Device device;
  Expr kept = 0;
  Expr reduced = 1;
  bool rows_are_contiguous = false;  // Whether `j` rather than `i` steps through memory.
  bool scans_backward = false;       // Whether `j` runs from the end of a row to its start.
  bool has_vector_atomics = false;   // Whether the GPU can add several neighbouring floats to memory at once.
  int64_t folded_rows = 1;           // The last fold has fewer if this does not divide `kept`.
  Expr run =
      0;  // If not 0, the variable of the fast axis counts runs of this length, and `ir` or `jr` is the place in one.
  std::vector<Expr> parameters;  // Its symbols, once they are its own: see `extract_parameters`.
  std::vector<Buffer> buffers;
  std::vector<Instruction> instructions;
  std::vector<Fault> faults;

  bool has(Instruction::Kind kind) const;
  bool scatters() const;
};

// A variable that runs over [0, size).
Expr axis(std::string name, const Expr& size);

inline Expr divide_up(const Expr& count, int64_t unit) { return floor_div(count + (unit - 1), unit); }
inline int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

// The name of an instruction's value.
std::string value_name(int instruction);

// Whether each instruction depends on the reduced axis, or acts once for every position along it.
std::vector<bool> runs_in_loop(const Program& program);

// Programs that print alike are equal.
std::string print(const Program& program);

}  // namespace fulmen::loops
