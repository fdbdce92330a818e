#pragma once

#include <cstdint>
#include <vector>

#include "base/source_line.h"
#include "torch/python.h"

namespace fulmen::interpreter {

// One instruction set for every CPython version. Unless noted, an instruction has the stack effect of its CPython
// namesake. A call takes two entries below its arguments: the callable and a null, in either order, or the
// callable and its first argument.
enum class Opcode : uint8_t {
  kUnsupported,  // `argument` is CPython's opcode.
  kPop,
  kPushNull,
  kCopy,
  kSwap,
  kLoadObject,  // Pushes `object`.
  kLoadFast,
  kLoadFastAndClear,
  kStoreFast,
  kDeleteFast,
  kMakeCell,
  kLoadDeref,
  kStoreDeref,
  kDeleteDeref,
  kLoadGlobal,
  kStoreGlobal,
  kDeleteGlobal,
  kLoadLocals,
  kLoadFromDictOrGlobals,
  kLoadFromDictOrDeref,
  kSetupAnnotations,
  kLoadAttribute,
  kStoreAttribute,
  kDeleteAttribute,
  kLoadSuperAttribute,  // `argument` is 0 if the source says `super()`.
  kLoadSpecial,         // Replaces an object with its bound special method.
  kLoadItem,
  kStoreItem,
  kDeleteItem,
  kUnary,  // `object` names the special method.
  kNot,
  kToBool,
  kBinary,
  kCompare,
  kIs,
  kContains,
  kBuildTuple,
  kBuildList,
  kBuildSet,
  kBuildMap,
  kBuildConstKeyMap,
  kBuildSlice,
  kBuildString,
  kListAppend,
  kListExtend,
  kListToTuple,
  kSetAdd,
  kSetUpdate,
  kMapAdd,
  kDictUpdate,
  kDictMerge,
  kUnpack,
  kUnpackStarred,
  kConvert,
  kFormat,  // Pops a format specification first if `argument` is 1.
  kJump,
  kJumpIfTrue,  // These four pop their condition.
  kJumpIfFalse,
  kJumpIfNone,
  kJumpIfNotNone,
  kJumpIfTrueOrPop,
  kJumpIfFalseOrPop,
  kGetIterator,
  kForIterator,  // At the end, pushes a null and jumps.
  kSend,         // At the end, replaces the value sent with the result and jumps.
  kYield,
  kReturn,
  kCall,
  kCallKeywords,
  kCallUnpacked,
  kMakeFunction,
  kSetFunctionAttribute,
  kImportName,
  kImportFrom,
  kRaise,
  kReraise,
  kPushException,
  kPopException,
  kMatchException,
  kExitWithException,  // `argument` is the depth of `__exit__` on the stack.
  kGetLength,
  kMatchFlag,
  kMatchKeys,
  kMatchClass,
};

// kBinary numbers its operators as CPython does, with the in-place forms last.
inline constexpr int kFirstInPlaceOperator = 13;

struct Instruction {
  Opcode opcode;
  int argument = 0;   // For a jump, the index of its target.
  nb::handle object;  // A name or constant, which the code object keeps alive.
  int offset = 0;     // In CPython's bytecode.
  int handler = -1;
  mutable int line = 0;      // Looked up on first use.
  mutable nb::object relay;  // Code that passes for this line, made on first use.
};

struct Handler {
  int target;
  int depth;
  bool push_offset;
};

struct Code {
  std::vector<Instruction> instructions;
  std::vector<Handler> handlers;
  nb::object local_names;  // Variables, then cells, then free variables.
  std::shared_ptr<const std::string> file;
  bool is_library = false;    // Part of torch, Fulmen or the standard library.
  bool is_plumbing = false;   // Part of a library, and of no layer of a model: there is little in it to compile.
  bool is_optimizer = false;  // Part of `torch.optim`, whose objects are not made to be shared between threads.
  bool is_complete = true;    // Every instruction has a translation.
};

// Translates a code object. The result is cached on it and lives as long as it does.
const Code& decode(nb::handle code, nb::handle globals);

std::string opcode_name(int opcode);

}  // namespace fulmen::interpreter
