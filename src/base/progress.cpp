#include "base/progress.h"

#include <unistd.h>

#include <chrono>
#include <cstdio>

#include "base/fork_safe_mutex.h"

namespace fulmen {
namespace {

constexpr std::chrono::seconds kPatience(2);
constexpr std::chrono::milliseconds kInterval(250);
constexpr const char* kEraseLine = "\r\033[K";

ForkSafeMutex mutex;
std::string current_activity;

}  // namespace

Progress::Progress() {
  // A job in the background would write over the prompt.
  if (isatty(STDERR_FILENO) != 0 && (tcgetpgrp(STDERR_FILENO) == getpgrp() || tcgetpgrp(STDERR_FILENO) < 0))
    thread_ = std::thread([this] { show(); });
}

Progress::~Progress() {
  if (!thread_.joinable()) return;
  {
    std::scoped_lock lock(mutex);
    is_done_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Progress::report(std::string activity) {
  std::scoped_lock lock(mutex);
  current_activity = std::move(activity);
}

void Progress::show() {
  auto start = std::chrono::steady_clock::now();
  std::unique_lock<std::mutex> lock(mutex);
  if (wake_.wait_for(lock, kPatience, [this] { return is_done_; })) return;
  do {
    std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    std::fprintf(stderr, "%sFulmen is compiling (%.0f s): %s", kEraseLine, elapsed.count(), current_activity.c_str());
  } while (!wake_.wait_for(lock, kInterval, [this] { return is_done_; }));
  std::fputs(kEraseLine, stderr);
}

}  // namespace fulmen
