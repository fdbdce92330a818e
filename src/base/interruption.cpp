#include "base/interruption.h"

#include <chrono>

namespace fulmen {
namespace {

constexpr std::chrono::milliseconds kInterval(50);

void (*current_handler)() = nullptr;

}  // namespace

void check_for_interruption() {
  thread_local std::chrono::steady_clock::time_point next;
  auto now = std::chrono::steady_clock::now();
  if (current_handler == nullptr || now < next) return;
  next = now + kInterval;
  current_handler();
}

void set_interruption_handler(void (*handler)()) { current_handler = handler; }

}  // namespace fulmen
