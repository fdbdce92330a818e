#pragma once

#include "ir/builder.h"

// Operations among the ranks of a process group.
namespace fulmen::collectives {

// A process group, as one kind of parallelism uses it.
struct Group {
  int64_t rank = 0;
  int64_t size = 1;
  int64_t bucket_bytes = 0;  // Collectives of one kind and one bucket name are joined up to this.
  int64_t window_bytes = 0;  // How much may be prefetched, or wait to be scattered.
};

// Takes the name that traces give it. Not thread-safe: Python's lock guards these.
void define_group(const std::string& name, const Group& group);

// What a program and autodiff see. They have no effects, since every rank transforms them alike.
// All take (x, group, dim, size, name, bucket, again), where a whole tensor has `size` along `dim`.
extern const OpInfo kReplicated, kAllReduce;  // Each is the other's derivative. The first gives x.
extern const OpInfo kAllGather, kOwnPart;     // Likewise, where all ranks compute the same from the whole.
extern const OpInfo kUnshard;                 // Gathers a weight. With `again`, backward gathers it anew.
extern const OpInfo kReduceScatter;           // Its derivative.

// What runs: (tensors, group), then (dims, sizes) for the last two. Each gives a buffer that is still being filled.
extern const OpInfo kStartAllReduce, kStartAllGather, kStartReduceScatter;
extern const OpInfo kWaitForSum, kWaitForGather;  // (buffer): a result for each of those tensors.
extern const OpInfo kAgree;  // (group, summary, elements): fails unless all ranks are about to run the same.

enum Position : uint8_t { kTensor, kGroup, kDim, kSize, kName, kBucket, kAgain };

const Group& group_of(const Args& args);

// The record of an operator such as `fulmen::unshard`, or null.
const OpInfo* find(std::string_view target);

bool is_collective(const Op& op);
bool has_collectives(const Trace& trace);
inline bool is_gathered_again(const Op& op) { return op.is(kUnshard) && op.args[kAgain] == Arg(true); }

// Fusion moves nothing across these, or the work that was meant to overlap a reduction would not.
inline bool brackets_reduction(const Op& op) {
  return op.is(kStartAllReduce) || op.is(kStartReduceScatter) || op.is(kWaitForSum);
}

// Whether other ranks take part in it, so that one rank cannot run it a second time.
bool communicates(const Op& op);

}  // namespace fulmen::collectives
