#include "runtime/kernels/tuned_matmul.h"

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "base/text.h"
#include "runtime/autotuner.h"
#include "runtime/kernels/cuda_driver.h"
#include "runtime/kernels/cuda_streams.h"
#include "runtime/kernels/disk_cache.h"

namespace fulmen::kernels {
namespace {

constexpr int kAlgorithmsToTry = 8;

// Some of them are much slower, so sizes that were not in a trace's first run must show that they recur.
constexpr size_t kLaunchesBeforeTrying = 32;

// A matmul of this many multiplications takes about 3 ms on an H100.
constexpr double kLargestToRepeat = 1e12;

// Symbolic sizes can make a new problem of every call.
constexpr size_t kMostProblems = 4096;

class TunedMatmul {
 public:
  TunedMatmul(const MatmulProblem& problem, const MatmulBuffers& buffers)
      : matmul_(problem, buffers),
        algorithms_(matmul_.algorithms(1)),
        is_cheap_to_repeat_(static_cast<double>(problem.rows * problem.columns) * static_cast<double>(problem.depth) <=
                            kLargestToRepeat) {}

  bool launch(const MatmulBuffers& buffers, void* stream, bool may_try, bool is_captured,
              const std::function<void*(size_t)>& allocate_workspace) {
    std::unique_lock lock(mutex_);
    if (algorithms_.empty()) return false;
    was_in_first_run_ |= !may_try;
    bool starts_tuning = may_try && !has_looked_ && (was_in_first_run_ || ++launches_ == kLaunchesBeforeTrying);
    if (starts_tuning) look_for_others();
    if (autotuner_ && !is_captured) collect_times();
    size_t bytes = autotuner_ ? std::ranges::max(algorithms_, {}, &MatmulAlgorithm::workspace_bytes).workspace_bytes
                              : algorithms_[chosen_].workspace_bytes;
    size_t usual = chosen_;
    bool is_open = autotuner_.has_value();
    lock.unlock();
    void* workspace = bytes > 0 ? allocate_workspace(bytes) : nullptr;
    lock.lock();
    std::optional<size_t> choice = is_open && autotuner_ && may_try && !is_captured ? autotuner_->next() : std::nullopt;
    if (!choice) matmul_.launch(algorithms_[usual], buffers, workspace, stream);
    // The first round loads every algorithm's kernel and tries the slow ones. Spread over later steps, it would
    // make each of them several times slower.
    bool repeats = starts_tuning && was_in_first_run_ && is_cheap_to_repeat_ && buffers.addend != buffers.result;
    for (; choice; choice = repeats ? autotuner_->next() : std::nullopt) {
      trials_.emplace_back(*choice, stream);
      matmul_.launch(algorithms_[*choice], buffers, workspace, stream);
      trials_.back().stopwatch.stop(stream);
    }
    return true;
  }

 private:
  struct Trial {
    Trial(size_t choice, void* stream) : choice(choice), stopwatch(stream) {}
    size_t choice;
    Stopwatch stopwatch;
  };

  void look_for_others() {
    has_looked_ = true;
    for (const MatmulAlgorithm& other : matmul_.algorithms(kAlgorithmsToTry)) {
      if (other.opaque != algorithms_[0].opaque && sum_alike(other, algorithms_[0])) algorithms_.push_back(other);
    }
    std::optional<std::string> stored = algorithms_.size() > 1 ? find_cached(key()) : std::nullopt;
    for (size_t i = 0; i < algorithms_.size(); ++i) {
      if (stored != cat(i)) continue;
      chosen_ = i;
      return;
    }
    if (algorithms_.size() > 1) autotuner_.emplace(algorithms_.size());
  }

  std::string key() const { return cat("The fastest of ", algorithms_.size(), " algorithms for ", matmul_.identity()); }

  void collect_times() {
    for (; autotuner_ && !trials_.empty(); trials_.pop_front()) {
      std::optional<double> seconds = trials_.front().stopwatch.seconds();
      if (!seconds) return;
      autotuner_->report(trials_.front().choice, *seconds);
      if (std::optional<size_t> winner = autotuner_->winner()) {
        chosen_ = *winner;
        autotuner_.reset();
        cached(key(), [&] { return cat(chosen_); });
      }
    }
  }

  std::mutex mutex_;
  Matmul matmul_;
  std::vector<MatmulAlgorithm> algorithms_;
  bool is_cheap_to_repeat_;
  bool was_in_first_run_ = false, has_looked_ = false;
  size_t chosen_ = 0;
  size_t launches_ = 0;
  std::optional<Autotuner> autotuner_;
  std::deque<Trial> trials_;
};

// The table is never destroyed, since CUDA may have shut down first.
std::shared_ptr<TunedMatmul> matmul_for(const MatmulProblem& problem, const MatmulBuffers& buffers) {
  static std::mutex mutex;
  static auto& known = *new std::map<MatmulProblem, std::shared_ptr<TunedMatmul>>;
  std::scoped_lock lock(mutex);
  if (auto found = known.find(problem); found != known.end()) return found->second;
  if (known.size() == kMostProblems) known.clear();
  return known.emplace(problem, std::make_shared<TunedMatmul>(problem, buffers)).first->second;
}

}  // namespace

bool launch_matmul(const MatmulProblem& problem, const MatmulBuffers& buffers, void* stream, bool may_try,
                   const std::function<void*(size_t bytes)>& allocate_workspace) {
  ContextScope scope = on_device(problem.device);
  bool is_captured = is_capturing(problem.device, stream);
  return matmul_for(problem, buffers)->launch(buffers, stream, may_try, is_captured, allocate_workspace);
}

}  // namespace fulmen::kernels
