#pragma once

#include "ir/type.h"
#include "torch/api.h"

namespace fulmen::torch {

bool is_tensor(nb::handle object);
bool is_on_gpu(nb::handle object);  // False for anything but a tensor.
bool requires_grad(nb::handle tensor);
int64_t version_of(nb::handle tensor);  // -1 for an inference tensor, which has none.

nb::handle to_python(DType dtype);
nb::object to_python(Device device);
nb::tuple to_python(const Shape& sizes);  // With symbols as `torch.SymInt`.
std::optional<DType> dtype_from(nb::handle dtype);
std::optional<Device> device_from(nb::handle device);

// Of a real or a fake tensor. Throws Unsupported for a device or a dtype that traces cannot hold.
TensorType type_of(nb::handle tensor);

// The type that a tensor has in one call.
TensorType evaluate(TensorType type, const Numbers& numbers);

// Of a real tensor. It lasts until the tensor changes, or until the thread's next question about a tensor.
struct Layout {
  std::span<const int64_t> sizes, strides;
};
std::optional<Layout> layout_of(nb::handle tensor);

// Whether two real tensors may have elements in common.
struct ByteRange {
  const char* begin = nullptr;
  const char* end = nullptr;
  bool overlaps(const ByteRange& other) const { return begin < other.end && other.begin < end; }
};
ByteRange byte_range(nb::handle tensor);

// A tensor type, prepared for quick use on every call. Any tensor fits its symbolic sizes and strides.
class TensorSpec {
 public:
  explicit TensorSpec(const TensorType& type);

  enum class Fit : uint8_t { kExact, kSameLayout, kOtherLayout, kOtherType };
  Fit fit(nb::handle tensor, void** data = nullptr) const;

  // Whether it fits exactly, and memory holds its values as they read: it is not lazily negated or conjugated.
  bool describes(nb::handle tensor) const;

  nb::object allocate() const;
  nb::object view(nb::handle base, nb::handle offset) const;

 private:
  DType dtype_;
  Device device_;
  std::vector<int64_t> sizes_, strides_;
  nb::tuple python_sizes_, python_strides_;
};

// PyTorch's current stream on a GPU.
void* current_stream(Device device);

}  // namespace fulmen::torch
