#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

// Small jobs on streams. `device` is an index.
namespace fulmen::kernels {

// False without a driver that Fulmen can use. Nothing else here may then be called.
bool has_streams();

struct Transfer {
  const void* source;
  void* target;
  uint64_t bytes;
};

// Copies on the device, with one launch for many.
void copy_all(std::span<const Transfer> transfers, int device, void* stream);
std::string copy_kernel_source();

// Loads what so many copies need, so that they cannot fail for want of it.
void prepare_copies(size_t count, int device);

bool is_capturing(int device, void* stream);

// A stream that nothing else in the process uses. It is never destroyed.
void* new_stream(int device);

// Reads one number of up to eight bytes as it is at this point of a stream, without waiting for later work there.
class PendingRead {
 public:
  PendingRead(const void* source, size_t bytes, int device, void* stream);
  PendingRead(const PendingRead&) = delete;
  PendingRead& operator=(const PendingRead&) = delete;
  ~PendingRead();

  // Its bits, with zeros above them.
  uint64_t wait() const;

 private:
  struct Mailbox {
    uint64_t* word;
    void* event;
  };
  static std::vector<Mailbox>& spare_mailboxes(int device);

  int device_;
  Mailbox mailbox_{};
};

// Times what is put into a stream between its making and `stop`. The stream's context must be current.
class Stopwatch {
 public:
  explicit Stopwatch(void* stream);
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch();

  void stop(void* stream);

  // None until the GPU has got that far, and infinite if it was never stopped.
  std::optional<double> seconds() const;

 private:
  void *start_ = nullptr, *end_ = nullptr;
};

// Makes work that shares memory take turns, on whichever streams it runs.
class Turns {
 public:
  explicit Turns(int device);
  Turns(const Turns&) = delete;
  Turns& operator=(const Turns&) = delete;
  ~Turns();

  void begin(void* stream);
  void end(void* stream);

 private:
  int device_;
  void* event_ = nullptr;
  void* last_stream_ = nullptr;
};

}  // namespace fulmen::kernels
