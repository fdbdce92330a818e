#include "torch/tensor.h"

#include <algorithm>
#include <array>
#include <span>

#include "base/error.h"
#include "torch/numbers/symbolic_node.h"

namespace fulmen::torch {
namespace {

// The parts of DLPack 1.3's ABI that we use.
struct DLTensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};
struct DLPackExchange {
  uint32_t major, minor;
  void *previous, *allocate, *export_managed, *import_managed;
  int (*describe)(void* object, DLTensor* out);
};
constexpr int64_t kAny = -1;
constexpr int kDLCpu = 1, kDLCuda = 2, kDLPinned = 3;

// DLPack's type code for each DType.
constexpr std::array<uint8_t, kDTypeCount> kCodes = {6, 1, 0, 0, 0, 0,  2,  4,  2,  2, 5,
                                                     5, 5, 1, 1, 1, 10, 12, 11, 13, 14};

const DLPackExchange* find_exchange() {
  nb::handle capsule = api("dlpack_exchange");
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  const auto* exchange = static_cast<DLPackExchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return exchange->major == 1 && exchange->describe != nullptr ? exchange : nullptr;
}

// For versions of torch without the exchange API. The arrays last until the thread's next call.
bool describe_with_getters(nb::handle tensor, DLTensor& out) {
  thread_local std::vector<int64_t> numbers;
  nb::object address = api("address_of")(tensor);
  if (address.is_none()) return false;
  std::optional<DType> dtype = dtype_from(tensor.attr("dtype"));
  std::optional<Device> device = device_from(tensor.attr("device"));
  if (!dtype || !device) return false;
  numbers.clear();
  for (nb::handle number : tensor.attr("shape")) numbers.push_back(nb::cast<int64_t>(number));
  auto rank = static_cast<int32_t>(numbers.size());
  for (nb::handle number : tensor.attr("stride")()) numbers.push_back(nb::cast<int64_t>(number));
  out = {PyLong_AsVoidPtr(address.ptr()),
         device->is_cuda() ? kDLCuda : kDLCpu,
         device->index,
         rank,
         kCodes[static_cast<int>(*dtype)],
         static_cast<uint8_t>(8 * item_size(*dtype)),
         1,
         numbers.data(),
         numbers.data() + rank,
         0};
  return true;
}

bool describe(nb::handle tensor, DLTensor& out) {
  static const DLPackExchange* const kExchange = find_exchange();
  if (kExchange == nullptr) return describe_with_getters(tensor, out);
  if (kExchange->describe(tensor.ptr(), &out) == 0) return true;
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
  static nb::handle type = api("TensorBase");
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

bool is_on_gpu(nb::handle object) { return is_tensor(object) && is_true(object.attr("is_cuda")); }

bool requires_grad(nb::handle tensor) {
  static nb::handle descriptor = api("requires_grad_descriptor");
  return is_true(checked(Py_TYPE(descriptor.ptr())->tp_descr_get(descriptor.ptr(), tensor.ptr(), nullptr)));
}

int64_t version_of(nb::handle tensor) {
  static nb::handle descriptor = api("version_descriptor");
  auto version = nb::steal(Py_TYPE(descriptor.ptr())->tp_descr_get(descriptor.ptr(), tensor.ptr(), nullptr));
  if (version.is_valid()) return PyLong_AsLongLong(version.ptr());
  PyErr_Clear();
  return -1;
}

nb::handle to_python(DType dtype) {
  static const auto kDTypes = [] {
    std::array<nb::handle, kDTypeCount> all;
    for (int i = 0; i < kDTypeCount; ++i) {
      all[i] = nb::getattr(api("torch"), cat(torch_name(static_cast<DType>(i))).c_str(), nb::none()).release();
    }
    return all;
  }();
  return kDTypes[static_cast<int>(dtype)];
}

nb::object to_python(Device device) {
  static nb::handle make = api("device");
  return device.is_cuda() ? make("cuda", device.index) : make("cpu");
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
  static nb::handle current = api("current_cuda_device");
  static nb::handle is_rocm = api("is_rocm");  // It calls AMD's GPUs "cuda" too.
  std::string kind = text_of(device.attr("type"));
  if (kind == "cpu") return Device();
  if (kind != "cuda" || is_true(nb::borrow(is_rocm))) return std::nullopt;
  nb::object index = device.attr("index");
  return Device{Device::kCuda, nb::cast<int>(index.is_none() ? current() : index)};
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

bool is_symbolic(const TensorType& type) {
  return !std::ranges::all_of(type.sizes, &Expr::is_constant) || !std::ranges::all_of(type.strides, &Expr::is_constant);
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
  return {begin, begin + span * (raw.bits / 8)};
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
  bool is_on_device = device_.is_cuda() ? raw.device_type == kDLCuda && raw.device_id == device_.index
                                        : raw.device_type == kDLCpu || raw.device_type == kDLPinned;
  if (!is_on_device || raw.code != kCodes[static_cast<int>(dtype_)] || raw.bits != 8 * item_size(dtype_) ||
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
  static nb::handle is_neg = api("is_neg");
  static nb::handle is_conj = api("is_conj");
  if (fit(tensor) != Fit::kExact) return false;
  if (dtype_ != DType::kBF16 && is_differentiable(dtype_) && is_true(is_neg(tensor))) return false;
  return !is_complex(dtype_) || !is_true(is_conj(tensor));
}

nb::object TensorSpec::allocate() const {
  static nb::handle on_cpu = api("empty_strided_cpu");
  static nb::handle on_cuda = api("empty_strided_cuda");
  return (device_.is_cuda() ? on_cuda : on_cpu)(python_sizes_, python_strides_, to_python(dtype_));
}

nb::object TensorSpec::view(nb::handle base, nb::handle offset) const {
  static nb::handle reinterpret = api("reinterpret_tensor");
  return reinterpret(base, python_sizes_, python_strides_, offset);
}

void* current_stream(Device device) {
  static nb::handle get = api("current_raw_stream");
  return PyLong_AsVoidPtr(get(device.index).ptr());
}

}  // namespace fulmen::torch
