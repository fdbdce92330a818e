#include "kernel_harness.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "fusion/fuse.h"
#include "fusion/kernel.h"
#include "ops/accumulation.h"
#include "runtime/kernel.h"
#include "runtime/kernels/cuda_driver.h"
#include "runtime/kernels/files.h"
#include "symbolic/assumptions.h"

namespace fulmen::testing {
namespace {

// Keeps the tests out of the user's cache, and lets CPU kernels find threads as they do beside PyTorch.
class KernelEnvironment : public ::testing::Environment {
 public:
  void SetUp() override {
    dlopen("libgomp.so.1", RTLD_LAZY | RTLD_GLOBAL);
    if (!kernels::environment("FULMEN_CACHE_DIR").empty()) return;
    folder_.emplace(std::filesystem::temp_directory_path());
    setenv("FULMEN_CACHE_DIR", folder_->path().c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
  }
  void TearDown() override { folder_.reset(); }

 private:
  std::optional<kernels::TemporaryFolder> folder_;
};
const auto* const kEnvironment = ::testing::AddGlobalTestEnvironment(new KernelEnvironment);

template <class... Arguments>
void call_cuda(const char* name, Arguments... arguments) {
  static void* library = dlopen("libcuda.so.1", RTLD_LAZY);
  const kernels::CudaDriver& driver = *kernels::cuda_driver();
  kernels::ContextScope scope(driver, driver.primary_context(0));
  driver.check(reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...), name);
}

uint64_t encode(Number number, DType dtype) {
  if (!is_floating(dtype)) return static_cast<int64_t>(number);
  if (dtype == DType::kF64) return std::bit_cast<uint64_t>(static_cast<double>(number));
  auto bits = std::bit_cast<uint32_t>(static_cast<float>(number));
  if (dtype != DType::kF16) return dtype == DType::kF32 ? bits : bits >> 16;
  uint32_t sign = bits >> 31 << 15;
  if (!std::isfinite(number)) return sign | (std::isnan(number) ? 0x7E00 : 0x7C00);
  int exponent = number == 0 ? -14 : std::max(std::ilogb(number), -14);
  return sign | (((exponent + 14) << 10) + static_cast<int>(std::ldexp(std::abs(number), 10 - exponent)));
}

Number decode(uint64_t bits, DType dtype) {
  if (dtype == DType::kBool || dtype == DType::kU8) return static_cast<Number>(bits);
  if (!is_floating(dtype)) return rounded(static_cast<Number>(bits), dtype);
  if (dtype == DType::kF64) return std::bit_cast<double>(bits);
  if (dtype != DType::kF16)
    return std::bit_cast<float>(static_cast<uint32_t>(dtype == DType::kF32 ? bits : bits << 16));
  int exponent = static_cast<int>(bits >> 10 & 31);
  auto mantissa = static_cast<Number>(bits & 1023);
  Number size = exponent == 31  ? (mantissa == 0 ? INFINITY : NAN)
                : exponent == 0 ? std::ldexp(mantissa, -24)
                                : std::ldexp(mantissa + 1024, exponent - 25);
  return (bits & 0x8000) != 0 ? -size : size;
}

// A tensor's memory. On the CPU it lies against an unmapped page, which is before or after it.
class Memory {
 public:
  Memory(TensorType type, int misalignment)
      : type_(std::move(type)), offsets_(offsets_of(type_.sizes, type_.strides)), item_(item_size(type_.dtype)) {
    bytes_ = offsets_.empty() ? 0 : (*std::ranges::max_element(offsets_) + 1) * item_;
    if (bytes_ == 0) return;
    if (type_.device.is_cuda()) {
      call_cuda("cuMemAlloc_v2", &block_, bytes_ + misalignment * item_);
      data_ = block_ + misalignment * item_;
    } else {
      static std::minstd_rand side;
      auto page = static_cast<size_t>(getpagesize());
      size_t usable = (bytes_ + page - 1) / page * page;
      mapped_ = usable + 2 * page;
      block_ =
          static_cast<char*>(mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
      mprotect(block_ + page, usable, PROT_READ | PROT_WRITE);
      data_ = block_ + page + (side() % 3 == 0 ? 0 : usable - bytes_);
    }
    if (!is_sparse()) upload(0, std::string(bytes_, '\x5B'));
  }
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() {
    if (block_ == nullptr) return;
    type_.device.is_cuda() ? call_cuda("cuMemFree_v2", block_) : void(munmap(block_, mapped_));
  }

  void* data() const { return data_; }

  void write(const Elements& elements) {
    if (bytes_ == 0) return;
    std::string image(is_sparse() ? item_ : bytes_, '\x5B');
    for (size_t flat = 0; flat < offsets_.size(); ++flat) {
      uint64_t bits = encode(elements[flat], type_.dtype);
      std::memcpy(&image[is_sparse() ? 0 : offsets_[flat] * item_], &bits, item_);
      if (is_sparse()) upload(offsets_[flat] * item_, image);
    }
    if (!is_sparse()) upload(0, image);
  }

  Elements read() const {
    if (bytes_ == 0) return {};
    std::string image = is_sparse() ? "" : download(0, bytes_);
    Elements elements;
    for (int64_t offset : offsets_) {
      if (is_sparse()) image = download(offset * item_, item_);
      uint64_t bits = 0;
      std::memcpy(&bits, &image[is_sparse() ? 0 : offset * item_], item_);
      elements.push_back(decode(bits, type_.dtype));
    }
    return elements;
  }

 private:
  // A few elements that lie gigabytes apart are moved one by one, and the gaps are never touched.
  bool is_sparse() const { return bytes_ > 1 << 30; }

  void upload(size_t start, const std::string& image) {
    type_.device.is_cuda() ? call_cuda("cuMemcpyHtoD_v2", data_ + start, image.data(), image.size())
                           : void(std::memcpy(data_ + start, image.data(), image.size()));
  }

  std::string download(size_t start, size_t count) const {
    std::string image(count, '\0');
    type_.device.is_cuda() ? call_cuda("cuMemcpyDtoH_v2", image.data(), data_ + start, count)
                           : void(std::memcpy(image.data(), data_ + start, count));
    return image;
  }

  TensorType type_;
  std::vector<int64_t> offsets_;
  size_t item_;
  size_t bytes_ = 0, mapped_ = 0;
  char* block_ = nullptr;
  char* data_ = nullptr;
};

TensorType type_at(const Value& value, const Numbers& numbers) {
  TensorType type = value.type();
  for (Shape* shape : {&type.sizes, &type.strides}) {
    for (Expr& entry : *shape) entry = evaluate(entry, numbers);
  }
  return type;
}

void launch(const Kernel& kernel, const Op& op, const Numbers& numbers, ValueMap<Elements>& known, int misalignment) {
  std::vector<std::unique_ptr<Memory>> tensors;
  for (const Value& argument : op.args.tensors()) {
    tensors.emplace_back(std::make_unique<Memory>(type_at(argument, numbers), misalignment))->write(known.at(argument));
  }
  size_t first_result = tensors.size();
  for (size_t position = 0; position < op.results.size(); ++position) {
    tensors.push_back(std::make_unique<Memory>(type_at(op.results[position], numbers), 0));
    int destination = fusion::fusion_of(op).destinations[position];
    if (destination != loops::kNone) tensors.back()->write(known.at(op.args[destination].tensor()));
  }
  std::vector<void*> buffers;
  buffers.reserve(tensors.size());
  for (const auto& tensor : tensors) buffers.push_back(tensor->data());
  kernel.launch(buffers.data(), {.threads = 2, .numbers = numbers});
  for (const Value& result : op.results) known[result] = tensors[first_result++]->read();
}

// `arg` without symbols. Its tensors are new values, whose elements go into `operands`.
Arg arg_at(const Arg& arg, const Numbers& numbers, const ValueMap<Elements>& known, ValueMap<Elements>& operands) {
  if (arg.is<Expr>()) return evaluate(arg.as<Expr>(), numbers);
  if (arg.is<SymbolicFloat>()) return std::bit_cast<double>(evaluate(arg.as<SymbolicFloat>().bits, numbers));
  if (arg.is_tensor()) {
    Value value(arg.tensor().name(), type_at(arg.tensor(), numbers));
    operands[value] = known.at(arg.tensor());
    return value;
  }
  if (!arg.is<Arg::List>()) return arg;
  Arg::List items = arg.as<Arg::List>();
  for (Arg& item : items) item = arg_at(item, numbers, known, operands);
  return items;
}

void run_plainly(const Op& op, const Numbers& numbers, ValueMap<Elements>& known) {
  Op plain = op;
  ValueMap<Elements> operands;
  for (Arg& arg : plain.args.positional) arg = arg_at(arg, numbers, known, operands);
  plain.results = {Value(op.result().name(), type_at(op.result(), numbers))};
  known[op.result()] = op.is(kOpaque) ? known.at(op.args[0].tensor()) : evaluate(plain, operands);
}

std::vector<const Op*> fusions_of(const Trace& trace) {
  std::vector<const Op*> fusions;
  for (const OpRef& op : trace.ops) {
    if (op->is(Family::kFusion)) fusions.push_back(op.get());
  }
  return fusions;
}

std::vector<Elements> outputs_of(const Trace& trace, const ValueMap<Elements>& known) {
  std::vector<Elements> outputs;
  for (const Value& output : trace.outputs) outputs.push_back(known.at(output));
  return outputs;
}

}  // namespace

const OpInfo kOpaque = {.module = "test", .name = "opaque", .shape = [](const Args& args) {
                          const Value& x = args[0].tensor();
                          return std::vector{contiguous_type(x.dtype(), x.device(), x.sizes())};
                        }};

Expr Sketch::symbol(int64_t example, Range range) {
  numbers.push_back(example);
  return Expr::symbol(static_cast<int>(numbers.size()) - 1, range, example);
}

ops::Term Sketch::input(DType dtype, const Shape& sizes, Elements elements) {
  return input(contiguous_type(dtype, device, sizes), std::move(elements));
}

ops::Term Sketch::input(const TensorType& type, Elements elements) {
  Value value = trace.inputs.emplace_back(b.new_value(type));
  for (Number& number : elements) number = rounded(number, type.dtype);
  inputs_[value] = std::move(elements);
  return term(value);
}

ValueMap<Elements> Sketch::draw_inputs() const {
  ValueMap<Elements> drawn = inputs_;
  std::mt19937 random(1);
  for (const Value& input : trace.inputs) {
    Elements& elements = drawn[input];
    if (!elements.empty()) continue;
    // Drawn by address, so that elements which share one are equal.
    Elements memory;
    double spread = input.dtype() == DType::kBool ? 1.5 : is_floating(input.dtype()) ? 2 : 100;
    std::uniform_real_distribution<double> distribution(-spread, spread);
    TensorType type = type_at(input, numbers);
    for (size_t offset : offsets_of(type.sizes, type.strides)) {
      while (memory.size() <= offset) memory.push_back(distribution(random));
      elements.push_back(
          rounded(is_floating(input.dtype()) ? memory[offset] : std::trunc(memory[offset]), input.dtype()));
    }
  }
  return drawn;
}

Trace Sketch::fused() const {
  Trace result = fusion::prepare_and_fuse(trace, options);
  // Shape rules may ask which of two strides is larger.
  Assumptions scratch;
  scratch.set_numbers(numbers);
  Assumptions::Scope scope(&scratch);
  verify(trace);
  verify(result);
  return result;
}

int Sketch::count_kernels() const { return static_cast<int>(fusions_of(fused()).size()); }

std::vector<Elements> Sketch::run(int misalignment) {
  Trace plan = fused();
  std::vector<std::shared_ptr<const Kernel>> kernels = load_kernels(fusions_of(plan));
  auto kernel = kernels.begin();
  ValueMap<Elements> known = draw_inputs();
  for (const OpRef& op : plan.ops) {
    bool is_long_scan = device.is_cuda() && op->is(prims::kPrefixScan);
    FULMEN_CHECK(op->is(Family::kView) || is_long_scan || !loops::is_fusible(*op), print(*op), " is in no kernel");
    op->is(Family::kFusion) ? launch(**kernel++, *op, numbers, known, misalignment) : run_plainly(*op, numbers, known);
  }
  return outputs_of(plan, known);
}

std::vector<Elements> Sketch::run_reference() {
  ValueMap<Elements> known = draw_inputs();
  for (const OpRef& op : trace.ops) run_plainly(*op, numbers, known);
  return outputs_of(trace, known);
}

::testing::AssertionResult Sketch::matches_reference(double tolerance, int misalignment) {
  std::vector<Elements> found = run(misalignment);
  std::vector<Elements> expected = run_reference();
  for (size_t output = 0; output < expected.size(); ++output) {
    Number largest = 0;
    for (Number number : expected[output])
      largest = std::isfinite(number) ? std::max(largest, std::abs(number)) : largest;
    for (size_t flat = 0; flat < expected[output].size(); ++flat) {
      Number a = found[output].at(flat);
      Number e = expected[output][flat];
      if (a == e || std::abs(a - e) <= tolerance * largest || (std::isnan(a) && std::isnan(e))) continue;
      return ::testing::AssertionFailure() << trace.outputs[output].name() << "[" << flat << "] is " << a << ", not "
                                           << e << " with numbers " << join(numbers) << "\n"
                                           << print(fused());
    }
  }
  return ::testing::AssertionSuccess();
}

void OnEachDevice::SetUp() {
  if (!device().is_cuda()) {
    if (!cpu_compiler_available()) GTEST_SKIP() << "no C++ compiler";
  } else if (kernels::cuda_driver() == nullptr || !cuda_compiler_available()) {
    GTEST_SKIP() << "no GPU, or no NVRTC for it";
  }
}

}  // namespace fulmen::testing
