#include "runtime/heap.h"

#include <algorithm>
#include <cstdlib>

namespace fulmen {
namespace {

// At first glibc gives blocks of this size back to the system, so that each call pays a fault for each of their pages.
constexpr int64_t kReturnedBytes = 128 << 10;

// Just under the largest block that glibc learns from.
constexpr size_t kTeachingBytes = 31 << 20;

bool is_large_on_cpu(const Value& tensor) {
  return !tensor.device().is_cuda() && tensor.numel().estimate() >= kReturnedBytes / item_size(tensor.dtype());
}

}  // namespace

// Once it has freed a block, glibc serves smaller ones from its heap, and keeps twice as much free there. Unlike
// mallopt, this yields to thresholds that the user has set. No page of the block is used.
void prepare_heap(std::span<const Value> tensors) {
  if (std::ranges::none_of(tensors, is_large_on_cpu)) return;
  void* volatile block = std::malloc(kTeachingBytes);
  std::free(block);
}

}  // namespace fulmen
