#pragma once

#include <condition_variable>
#include <string>
#include <thread>

namespace fulmen {

// Shows one line on a terminal while a compilation takes long, and erases it afterwards.
class Progress {
 public:
  Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // Says what is being done now. May be called from any thread.
  static void report(std::string activity);

 private:
  void show();

  std::condition_variable wake_;
  bool is_done_ = false;
  std::thread thread_;  // Not Python's, which traced programs could notice.
};

}  // namespace fulmen
