#pragma once

#include <algorithm>
#include <deque>

#include "base/fork_safe_mutex.h"
#include "codegen/source.h"
#include "symbolic/assumptions.h"

namespace fulmen::kernels {

// The compiled code of one program for each class of sizes that has been met. May be used from any thread.
template <class Source>
class Variants {
 public:
  struct Variant {
    Source source;
    void* function;
  };

  struct Launch {
    const Variant& variant;
    int64_t tasks;
  };

  Variants(std::function<Source(std::span<const int64_t> parameters)> emit, std::function<void*(const Source&)> load)
      : emit_(std::move(emit)), load_(std::move(load)) {}

  // Also appends the numbers that the function takes.
  Launch prepare(std::span<const int64_t> parameters, Numbers& passed) {
    std::scoped_lock lock(mutex_);
    // The layers of a model launch a kernel with the same sizes one after another.
    if (last_ == nullptr || !std::ranges::equal(parameters, last_parameters_)) {
      last_ = &find(parameters);
      last_parameters_.assign(parameters.begin(), parameters.end());
      last_tasks_ = evaluate(last_->source.tasks, parameters);
      last_passed_.clear();
      last_->source.indices.append_passed(parameters, last_passed_);
    }
    passed.insert(passed.end(), last_passed_.begin(), last_passed_.end());
    return {*last_, last_tasks_};
  }

 private:
  const Variant& find(std::span<const int64_t> parameters) {
    for (const Variant& variant : variants_) {
      if (variant.source.sizes.contains(parameters)) return variant;
    }
    Source source = emit(parameters);
    auto twin =
        std::ranges::find_if(variants_, [&](const Variant& other) { return other.source.kernel == source.kernel; });
    void* function = twin != variants_.end() ? twin->function : load_(source);
    return variants_.emplace_back(Variant{std::move(source), function});
  }

  // A launch may come while other code is being traced, whose symbols are not the program's.
  Source emit(std::span<const int64_t> parameters) const {
    Assumptions::Scope none(nullptr);
    return emit_(parameters);
  }

  std::function<Source(std::span<const int64_t>)> emit_;
  std::function<void*(const Source&)> load_;
  ForkSafeMutex mutex_;
  std::deque<Variant> variants_;
  const Variant* last_ = nullptr;
  Numbers last_parameters_, last_passed_;
  int64_t last_tasks_ = 0;
};

}  // namespace fulmen::kernels
