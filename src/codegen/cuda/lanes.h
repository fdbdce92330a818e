#pragma once

#include "codegen/size_class.h"
#include "loops/schedule.h"

namespace fulmen::codegen {

inline constexpr int64_t kVectorBytes = 16;

// The widest vectors that do not turn contiguous accesses into scattered ones. If they need symbolic sizes to be
// multiples of something, calls fall into two classes: those where all of them are, and the rest.
loops::Schedule vectorize_for_cuda(const loops::Program& program, SizeClass& sizes);

// The smallest element among the tensors that make up most of the traffic, in bytes.
int narrowest_item(const loops::Program& program);

}  // namespace fulmen::codegen
