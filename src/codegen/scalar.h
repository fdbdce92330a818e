#pragma once

#include "loops/program.h"

// Scalar C++ that reads the same on every device.
namespace fulmen::codegen {

// The type of a value in a variable, and in memory.
std::string_view value_type(DType dtype);
std::string_view memory_type(DType dtype);

std::string from_memory(DType dtype, const std::string& element);
std::string to_memory(DType dtype, const std::string& value);

std::string constant_text(const loops::Instruction& constant);

// The expression of a kCompute instruction.
std::string compute_text(const loops::Program& program, const loops::Instruction& instruction);

// The same, before a result of a half type is rounded.
std::string unrounded_text(const loops::Instruction& instruction);

// What a scatter stores, from the element that is there and the one that it brings, all as they are in memory.
std::string scattered_text(const loops::Instruction& store, const std::string& old, const std::string& element);

// For a kReduce, a kScan or a kFold: the starting value, one step, and a function object that takes a step.
std::string identity_text(const loops::Instruction& reduction);
std::string combine_text(const loops::Instruction& reduction, const std::string& total, const std::string& element);
std::string combiner_text(const loops::Instruction& reduction);

}  // namespace fulmen::codegen
