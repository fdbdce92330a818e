#include "torch/tensor.h"

#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <span>

#include "base/error.h"
#include "torch/bridge.h"
#include "torch/numbers/symbolic_node.h"

namespace fulmen::torch {
namespace {

constexpr int64_t kAny = -1;

// For each DType.
constexpr std::array<DLDataTypeCode, kDTypeCount> kCodes = {kDLBool,
                                                            kDLUInt,
                                                            kDLInt,
                                                            kDLInt,
                                                            kDLInt,
                                                            kDLInt,
                                                            kDLFloat,
                                                            kDLBfloat,
                                                            kDLFloat,
                                                            kDLFloat,
                                                            kDLComplex,
                                                            kDLComplex,
                                                            kDLComplex,
                                                            kDLUInt,
                                                            kDLUInt,
                                                            kDLUInt,
                                                            kDLFloat8_e4m3fn,
                                                            kDLFloat8_e5m2,
                                                            kDLFloat8_e4m3fnuz,
                                                            kDLFloat8_e5m2fnuz,
                                                            kDLFloat8_e8m0fnu};

const DLPackExchangeAPI* find_exchange() {
  PyObject* capsule = bridge().dlpack_exchange.ptr();
  if (!PyCapsule_IsValid(capsule, "dlpack_exchange_api")) return nullptr;
  const auto* exchange = static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  bool is_usable =
      exchange->header.version.major == DLPACK_MAJOR_VERSION && exchange->dltensor_from_py_object_no_sync != nullptr;
  return is_usable ? exchange : nullptr;
}

nb::object read_through(nb::handle descriptor, nb::handle tensor) {
  return nb::steal(Py_TYPE(descriptor.ptr())->tp_descr_get(descriptor.ptr(), tensor.ptr(), nullptr));
}

// For versions of torch without the exchange API. The arrays last until the thread's next call.
bool describe_with_getters(nb::handle tensor, DLTensor& out) {
  thread_local std::vector<int64_t> numbers;
  nb::object address = bridge().address_of(tensor);
  if (address.is_none()) return false;
  std::optional<DType> dtype = dtype_from(tensor.attr("dtype"));
  std::optional<Device> device = device_from(tensor.attr("device"));
  if (!dtype || !device) return false;
  numbers.clear();
  for (nb::handle number : tensor.attr("shape")) numbers.push_back(nb::cast<int64_t>(number));
  auto rank = static_cast<int32_t>(numbers.size());
  for (nb::handle number : tensor.attr("stride")()) numbers.push_back(nb::cast<int64_t>(number));
  out = {PyLong_AsVoidPtr(address.ptr()),
         {device->is_cuda() ? kDLCUDA : kDLCPU, device->index},
         rank,
         {static_cast<uint8_t>(kCodes[static_cast<int>(*dtype)]), static_cast<uint8_t>(8 * item_size(*dtype)), 1},
         numbers.data(),
         numbers.data() + rank,
         0};
  return true;
}

bool describe(nb::handle tensor, DLTensor& out) {
  static const DLPackExchangeAPI* const kExchange = find_exchange();
  if (kExchange == nullptr) return describe_with_getters(tensor, out);
  if (kExchange->dltensor_from_py_object_no_sync(tensor.ptr(), &out) == 0) return true;
  PyErr_Clear();
  return false;
}

Shape shape_from(nb::handle numbers) {
  Shape shape;
  for (nb::handle number : numbers) shape.emplace_back(nb::cast<int64_t>(number));
  return shape;
}

std::vector<int64_t> constants_of(const Shape& exprs) {
  std::vector<int64_t> numbers;
  numbers.reserve(exprs.size());
  for (const Expr& expr : exprs) numbers.push_back(expr.is_constant() ? expr.constant_part() : kAny);
  return numbers;
}

nb::tuple tuple_of(const std::vector<int64_t>& numbers) {
  auto tuple = nb::steal<nb::tuple>(checked(PyTuple_New(std::ssize(numbers))).release());
  for (Py_ssize_t i = 0; i < std::ssize(numbers); ++i)
    PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(numbers[i]).release().ptr());
  return tuple;
}

bool allows(int64_t expected, int64_t found) { return expected == found || expected == kAny; }

}  // namespace

bool is_tensor(nb::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(bridge().tensor_base.ptr())) != 0;
}

bool is_on_gpu(nb::handle object) { return is_tensor(object) && is_true(object.attr("is_cuda")); }

bool requires_grad(nb::handle tensor) {
  return is_true(checked(read_through(bridge().requires_grad_descriptor, tensor).release().ptr()));
}

int64_t version_of(nb::handle tensor) {
  nb::object version = read_through(bridge().version_descriptor, tensor);
  if (version.is_valid()) return PyLong_AsLongLong(version.ptr());
  PyErr_Clear();
  return -1;
}

nb::handle to_python(DType dtype) {
  static const auto kDTypes = [] {
    std::array<nb::handle, kDTypeCount> all;
    for (int i = 0; i < kDTypeCount; ++i) {
      all[i] = nb::getattr(bridge().torch, cat(torch_name(static_cast<DType>(i))).c_str(), nb::none()).release();
    }
    return all;
  }();
  return kDTypes[static_cast<int>(dtype)];
}

nb::object to_python(Device device) {
  return device.is_cuda() ? bridge().device_class("cuda", device.index) : bridge().device_class("cpu");
}

nb::tuple to_python(const Shape& sizes) {
  nb::list items;
  for (const Expr& size : sizes) items.append(to_symbolic(size));
  return nb::tuple(items);
}

std::optional<DType> dtype_from(nb::handle dtype) {
  for (int i = 0; i < kDTypeCount; ++i) {
    if (to_python(static_cast<DType>(i)).is(dtype)) return static_cast<DType>(i);
  }
  return std::nullopt;
}

std::optional<Device> device_from(nb::handle device) {
  std::string kind = text_of(device.attr("type"));
  if (kind == "cpu") return Device();
  // ROCm calls AMD's GPUs "cuda" too.
  if (kind != "cuda" || is_true(nb::borrow(bridge().is_rocm))) return std::nullopt;
  nb::object index = device.attr("index");
  return Device{Device::kCuda, index.is_none() ? bridge().current_cuda_device() : nb::cast<int>(index)};
}

TensorType type_of(nb::handle tensor) {
  std::optional<DType> dtype = dtype_from(tensor.attr("dtype"));
  if (!dtype) throw Unsupported(cat("a tensor has dtype ", text_of(tensor.attr("dtype"))));
  std::optional<Device> device = device_from(tensor.attr("device"));
  if (!device) throw Unsupported(cat("a tensor is on the device ", text_of(tensor.attr("device"))));
  return {*dtype, *device, shape_from(tensor.attr("shape")), shape_from(tensor.attr("stride")())};
}

TensorType evaluate(TensorType type, const Numbers& numbers) {
  for (Shape* exprs : {&type.sizes, &type.strides}) {
    for (Expr& expr : *exprs) expr = fulmen::evaluate(expr, numbers);
  }
  return type;
}

std::optional<Layout> layout_of(nb::handle tensor) {
  DLTensor raw{};
  if (!describe(tensor, raw)) return std::nullopt;
  return Layout{std::span(raw.shape, raw.ndim), std::span(raw.strides, raw.ndim)};
}

ByteRange byte_range(nb::handle tensor) {
  DLTensor raw{};
  if (!is_tensor(tensor) || !describe(tensor, raw)) return {};
  int64_t span = 1;
  for (int dim = 0; dim < raw.ndim; ++dim) {
    if (raw.shape[dim] == 0) return {};
    span += (raw.shape[dim] - 1) * raw.strides[dim];
  }
  const char* begin = static_cast<char*>(raw.data) + raw.byte_offset;
  return {begin, begin + span * (raw.dtype.bits / 8)};
}

TensorSpec::TensorSpec(const TensorType& type)
    : dtype_(type.dtype),
      device_(type.device),
      sizes_(constants_of(type.sizes)),
      strides_(constants_of(type.strides)),
      python_sizes_(tuple_of(sizes_)),
      python_strides_(tuple_of(strides_)) {}

TensorSpec::Fit TensorSpec::fit(nb::handle tensor, void** data) const {
  DLTensor raw{};
  if (!is_tensor(tensor) || !describe(tensor, raw)) return Fit::kOtherType;
  bool is_on_device = device_.is_cuda() ? raw.device.device_type == kDLCUDA && raw.device.device_id == device_.index
                                        : raw.device.device_type == kDLCPU || raw.device.device_type == kDLCUDAHost;
  if (!is_on_device || raw.dtype.code != kCodes[static_cast<int>(dtype_)] || raw.dtype.bits != 8 * item_size(dtype_) ||
      !std::ranges::equal(sizes_, std::span(raw.shape, raw.ndim), allows)) {
    return Fit::kOtherType;
  }
  auto is_empty = [&] { return std::count(raw.shape, raw.shape + raw.ndim, 0) > 0; };
  if (raw.data == nullptr && !is_empty()) return Fit::kOtherLayout;  // Lazy zeros, or a wrapper subclass.
  if (data != nullptr) *data = static_cast<char*>(raw.data) + raw.byte_offset;
  Fit fit = Fit::kExact;
  for (int dim = 0; dim < raw.ndim; ++dim) {
    if (allows(strides_[dim], raw.strides[dim])) continue;
    if (raw.shape[dim] != 1 && !is_empty()) return Fit::kOtherLayout;
    fit = Fit::kSameLayout;
  }
  return fit;
}

bool TensorSpec::describes(nb::handle tensor) const {
  // An empty tensor's strides mean nothing, and NumPy's differ from PyTorch's.
  auto is_empty_by_chance = [&] {
    return std::ranges::any_of(sizes_, [](int64_t size) { return size < 0; }) &&
           nb::cast<int64_t>(tensor.attr("numel")()) == 0;
  };
  Fit found = fit(tensor);
  if (found != Fit::kExact && (found != Fit::kSameLayout || !is_empty_by_chance())) return false;
  // Asking costs a call. Only the imaginary part of a conjugate can reach a parameter negated.
  bool may_be_imaginary = dtype_ != DType::kBF16 && is_differentiable(dtype_);
  if ((may_be_imaginary || !tensor.type().is(bridge().parameter_class)) && bridge().is_neg(tensor)) return false;
  return !is_complex(dtype_) || !bridge().is_conj(tensor);
}

nb::object TensorSpec::allocate() const {
  return (device_.is_cuda() ? bridge().empty_strided_cuda : bridge().empty_strided_cpu)(python_sizes_, python_strides_,
                                                                                        to_python(dtype_));
}

nb::object TensorSpec::view(nb::handle base, nb::handle offset) const {
  return bridge().reinterpret_tensor(base, python_sizes_, python_strides_, offset);
}

void* current_stream(Device device) { return PyLong_AsVoidPtr(bridge().current_raw_stream(device.index).ptr()); }

}  // namespace fulmen::torch
