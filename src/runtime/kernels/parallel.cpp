#include "runtime/kernels/parallel.h"

#include <atomic>
#include <future>
#include <vector>

#include "base/interruption.h"
#include "runtime/kernels/processor.h"

namespace fulmen::kernels {

void run_in_parallel(size_t count, const std::function<void(size_t)>& job) {
  std::atomic<size_t> next = 0;
  auto work = [&] {
    try {
      for (size_t position = next++; position < count; position = next++) {
        check_for_interruption();
        job(position);
      }
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min(count, usable_cores())) helpers.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace fulmen::kernels
