#include "runtime/kernels/cuda_streams.h"

#include <array>
#include <limits>
#include <map>
#include <mutex>

#include "base/embedded.h"
#include "base/text.h"
#include "runtime/kernels/cuda_driver.h"
#include "runtime/kernels/nvrtc.h"

namespace fulmen::kernels {
namespace {

constexpr size_t kMostTransfers = 120;  // A kernel's parameters may take 4 KiB.
constexpr size_t kMostPlainCopies = 2;
constexpr uint64_t kChunkBytes = 16 << 10;
constexpr unsigned kThreads = 256;
constexpr unsigned kNonBlockingStream = 1;
constexpr unsigned kEventWithoutTiming = 2;
constexpr int kNotReady = 600;

struct ChunkedTransfer {
  Transfer transfer;
  uint64_t end_chunk;
};

const CudaDriver& driver() { return *cuda_driver(); }

// Null if NVRTC cannot compile for the device.
CudaDriver::Function copy_kernel(int device) {
  static std::mutex mutex;
  static std::map<int, CudaDriver::Function> functions;
  std::scoped_lock lock(mutex);
  if (auto known = functions.find(device); known != functions.end()) return known->second;
  int architecture = driver().architecture(device);
  if (!nvrtc_problem({architecture}).empty()) return functions[device] = nullptr;
  std::string cubin = compile_cubin(copy_kernel_source(), cat("sm_", architecture));
  CudaDriver::Module module = nullptr;
  CudaDriver::Function function = nullptr;
  driver().check(driver().load_module(&module, cubin.data()), "loading a kernel");
  driver().check(driver().module_function(&function, module, "fulmen_copy_tensors"), "loading a kernel");
  return functions[device] = function;
}

}  // namespace

std::string copy_kernel_source() {
  return cat("#define FM_MOST_TRANSFERS ", kMostTransfers, "\n#define FM_CHUNK_BYTES ", kChunkBytes, "ull\n",
             embedded_file("runtime/kernels/copies.inc"));
}

void prepare_copies(size_t count, int device) {
  ContextScope scope = on_device(device);
  if (count > kMostPlainCopies) copy_kernel(device);
}

void copy_all(std::span<const Transfer> transfers, int device, void* stream) {
  if (transfers.empty()) return;
  ContextScope scope = on_device(device);
  if (transfers.size() <= kMostPlainCopies || copy_kernel(device) == nullptr) {
    for (const auto& [source, target, bytes] : transfers)
      driver().check(driver().copy(target, source, bytes, stream), "copying a tensor");
    return;
  }
  for (size_t first = 0; first < transfers.size(); first += kMostTransfers) {
    std::array<ChunkedTransfer, kMostTransfers> items{};
    uint64_t chunks = 0;
    for (size_t i = 0; i < std::min(kMostTransfers, transfers.size() - first); ++i) {
      chunks += (transfers[first + i].bytes + kChunkBytes - 1) / kChunkBytes;
      items[i] = {transfers[first + i], chunks};
    }
    void* parameter = items.data();
    if (chunks == 0) continue;
    driver().check(driver().launch(copy_kernel(device), chunks, 1, 1, kThreads, 1, 1, 0, stream, &parameter, nullptr),
                   "copying tensors");
  }
}

bool has_streams() { return cuda_driver() != nullptr; }

bool is_capturing(int device, void* stream) {
  ContextScope scope = on_device(device);
  int status = 0;
  return driver().stream_capture_status(stream, &status) != 0 || status != 0;
}

void* new_stream(int device) {
  ContextScope scope = on_device(device);
  void* stream = nullptr;
  driver().check(driver().create_stream(&stream, kNonBlockingStream), "making a stream");
  return stream;
}

// Pinning memory is slow, so a mailbox is never freed. Callers take turns, as under the GIL.
std::vector<PendingRead::Mailbox>& PendingRead::spare_mailboxes(int device) {
  static auto& spares = *new std::map<int, std::vector<Mailbox>>;
  return spares[device];
}

PendingRead::PendingRead(const void* source, size_t bytes, int device, void* stream) : device_(device) {
  ContextScope scope = on_device(device);
  if (std::vector<Mailbox>& spares = spare_mailboxes(device); !spares.empty()) {
    mailbox_ = spares.back();
    spares.pop_back();
  } else {
    void* memory = nullptr;
    driver().check(driver().allocate_pinned(&memory, sizeof(uint64_t), 0), "pinning memory");
    driver().check(driver().create_event(&mailbox_.event, kEventWithoutTiming), "making an event");
    mailbox_.word = static_cast<uint64_t*>(memory);
  }
  *mailbox_.word = 0;
  driver().check(driver().copy_to_host(mailbox_.word, source, bytes, stream), "reading a tensor");
  driver().check(driver().record_event(mailbox_.event, stream), "recording an event");
}

// A copy that is still on its way would overwrite the next reader's.
PendingRead::~PendingRead() {
  if (driver().finish_event(mailbox_.event) == 0) spare_mailboxes(device_).push_back(mailbox_);
}

uint64_t PendingRead::wait() const {
  driver().check(driver().finish_event(mailbox_.event), "reading a tensor");
  return *mailbox_.word;
}

Stopwatch::Stopwatch(void* stream) {
  for (void** event : {&start_, &end_}) driver().check(driver().create_event(event, 0), "making an event");
  driver().check(driver().record_event(start_, stream), "recording an event");
}

Stopwatch::~Stopwatch() {
  for (void* event : {start_, end_}) driver().destroy_event(event);
}

void Stopwatch::stop(void* stream) { driver().check(driver().record_event(end_, stream), "recording an event"); }

std::optional<double> Stopwatch::seconds() const {
  float milliseconds = 0;
  int status = driver().time_between_events(&milliseconds, start_, end_);
  if (status == kNotReady) return std::nullopt;
  return status == 0 ? milliseconds / 1e3 : std::numeric_limits<double>::infinity();
}

Turns::Turns(int device) : device_(device) {
  ContextScope scope = on_device(device);
  driver().check(driver().create_event(&event_, kEventWithoutTiming), "making an event");
}

Turns::~Turns() { driver().destroy_event(event_); }

void Turns::begin(void* stream) {
  if (stream == last_stream_) return;
  ContextScope scope = on_device(device_);
  driver().check(driver().wait_for_event(stream, event_, 0), "waiting for another stream");
}

void Turns::end(void* stream) {
  ContextScope scope = on_device(device_);
  driver().check(driver().record_event(event_, last_stream_ = stream), "recording an event");
}

}  // namespace fulmen::kernels
