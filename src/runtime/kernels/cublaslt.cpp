#include "runtime/kernels/cublaslt.h"

#include <dlfcn.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>

#include "base/text.h"
#include "runtime/kernels/cuda_driver.h"
#include "runtime/kernels/symbol_finder.h"

namespace fulmen::kernels {
namespace {

// Values of the library's enumerations.
enum : uint8_t { kFloat32 = 0, kFloat16 = 2, kBfloat16 = 14, kComputeInFloat32 = 68 };
enum : uint8_t { kTransposeA = 3, kTransposeB = 4, kEpilogue = 7, kBiasAddress = 8, kAuxAddress = 11, kAuxStride = 12 };
enum : uint8_t { kNoEpilogue = 1, kWithBias = 4, kWithGelu = 32, kWithAux = 128 };
enum : uint8_t { kWorkspaceLimit = 1, kReductionMask = 3, kFirstAlignment = 5, kLastAlignment = 8 };
enum : uint8_t { kAlgorithmId = 0, kSplitCount = 2 };
constexpr uint32_t kReduceInComputeType = 2;

constexpr uint64_t kMostWorkspaceBytes = 32 << 20;
constexpr uint32_t kAlignedBytes = 16;

// The part of the C interface that is used. Every function but `version` gives 0 on success.
struct Library {
  using Setter = int (*)(void* object, int attribute, const void* value, size_t bytes);
  using Destroyer = int (*)(void* object);

  size_t (*version)();
  int (*create_handle)(void** handle);
  int (*create_operation)(void** operation, int compute_type, int scale_type);
  int (*create_layout)(void** layout, int type, uint64_t rows, uint64_t columns, int64_t stride);
  int (*create_preference)(void** preference);
  Setter set_in_operation, set_in_preference;
  Destroyer destroy_operation, destroy_layout, destroy_preference;
  int (*suggest)(void* handle, void* operation, void* a, void* b, void* c, void* d, void* preference, int wanted,
                 MatmulAlgorithm* algorithms, int* found);
  int (*algorithm_attribute)(const void* algorithm, int attribute, void* value, size_t bytes, size_t* written);
  int (*multiply)(void* handle, void* operation, const float* alpha, const void* a, void* a_layout, const void* b,
                  void* b_layout, const float* beta, const void* c, void* c_layout, void* d, void* d_layout,
                  const void* algorithm, void* workspace, size_t workspace_bytes, void* stream);
};

std::optional<Library> open_library() {
  void* loaded = dlopen("libcublasLt.so.13", RTLD_LAZY | RTLD_NOLOAD);
  if (loaded == nullptr) loaded = dlopen("libcublasLt.so.12", RTLD_LAZY | RTLD_NOLOAD);
  if (loaded == nullptr) return std::nullopt;
  SymbolFinder find{loaded};
  Library library{};
  find(library.version, "cublasLtGetVersion");
  find(library.create_handle, "cublasLtCreate");
  find(library.create_operation, "cublasLtMatmulDescCreate");
  find(library.create_layout, "cublasLtMatrixLayoutCreate");
  find(library.create_preference, "cublasLtMatmulPreferenceCreate");
  find(library.set_in_operation, "cublasLtMatmulDescSetAttribute");
  find(library.set_in_preference, "cublasLtMatmulPreferenceSetAttribute");
  find(library.destroy_operation, "cublasLtMatmulDescDestroy");
  find(library.destroy_layout, "cublasLtMatrixLayoutDestroy");
  find(library.destroy_preference, "cublasLtMatmulPreferenceDestroy");
  find(library.suggest, "cublasLtMatmulAlgoGetHeuristic");
  find(library.algorithm_attribute, "cublasLtMatmulAlgoConfigGetAttribute");
  find(library.multiply, "cublasLtMatmul");
  return find.found_all ? std::optional(library) : std::nullopt;
}

const Library* find_library() {
  static const std::optional<Library> kLibrary = open_library();
  return kLibrary ? &*kLibrary : nullptr;
}

const Library& lt() { return *find_library(); }

void check_status(int status, const char* action) {
  if (status != 0) throw std::runtime_error(cat("cuBLASLt gave status ", status, " while ", action));
}

template <class T>
void set_attribute(Library::Setter setter, void* object, int attribute, T value) {
  check_status(setter(object, attribute, static_cast<const void*>(&value), sizeof(T)), "describing a product");
}

// Never destroyed, since CUDA may have shut down first.
void* handle_on(int device) {
  static std::mutex mutex;
  static std::map<int, void*> handles;
  std::scoped_lock lock(mutex);
  void*& handle = handles[device];
  if (handle == nullptr) check_status(lt().create_handle(&handle), "starting");
  return handle;
}

int32_t attribute_of(const MatmulAlgorithm& algorithm, int attribute) {
  int32_t value = 0;
  size_t written = 0;
  check_status(lt().algorithm_attribute(&algorithm, attribute, &value, sizeof(value), &written),
               "reading an algorithm");
  return value;
}

}  // namespace

bool has_cublaslt() { return find_library() != nullptr; }

// The library stores by columns, so it is asked for the transpose: its A is the right factor, and its B the left.
Matmul::Matmul(const MatmulProblem& problem, const MatmulBuffers& buffers)
    : problem_(problem), handle_(handle_on(problem.device)) {
  auto describe = [&](void*& layout, int64_t rows, int64_t columns, MatmulProblem::Factor factor) {
    if (!factor.is_by_columns) std::swap(rows, columns);
    check_status(lt().create_layout(&layout, problem.is_bfloat16 ? kBfloat16 : kFloat16, rows, columns, factor.stride),
                 "describing a matrix");
  };
  describe(left_, problem.rows, problem.depth, problem.left);
  describe(right_, problem.depth, problem.columns, problem.right);
  describe(result_, problem.rows, problem.columns, {problem.columns});
  check_status(lt().create_operation(&operation_, kComputeInFloat32, kFloat32), "describing a product");
  uint32_t epilogue = (problem.has_bias ? kWithBias : 0) | (problem.applies_gelu ? kWithGelu : 0) |
                      (problem.keeps_gelu_input ? kWithAux : 0);
  set_attribute<uint32_t>(lt().set_in_operation, operation_, kEpilogue, std::max<uint32_t>(epilogue, kNoEpilogue));
  set_attribute<int32_t>(lt().set_in_operation, operation_, kTransposeA, problem.right.is_by_columns ? 1 : 0);
  set_attribute<int32_t>(lt().set_in_operation, operation_, kTransposeB, problem.left.is_by_columns ? 1 : 0);
  if (problem.keeps_gelu_input) set_attribute(lt().set_in_operation, operation_, kAuxStride, problem.columns);
  point_at(buffers);
}

Matmul::~Matmul() {
  lt().destroy_operation(operation_);
  for (void* layout : {left_, right_, result_}) lt().destroy_layout(layout);
}

void Matmul::point_at(const MatmulBuffers& buffers) {
  if (problem_.has_bias) set_attribute(lt().set_in_operation, operation_, kBiasAddress, buffers.bias);
  if (problem_.keeps_gelu_input) set_attribute(lt().set_in_operation, operation_, kAuxAddress, buffers.gelu_input);
}

std::vector<MatmulAlgorithm> Matmul::algorithms(int count) const {
  void* preference = nullptr;
  check_status(lt().create_preference(&preference), "choosing an algorithm");
  std::unique_ptr<void, Library::Destroyer> owner(preference, lt().destroy_preference);
  set_attribute(lt().set_in_preference, preference, kWorkspaceLimit, kMostWorkspaceBytes);
  set_attribute(lt().set_in_preference, preference, kReductionMask, kReduceInComputeType);
  for (int attribute = kFirstAlignment; attribute <= kLastAlignment; ++attribute)
    set_attribute(lt().set_in_preference, preference, attribute, kAlignedBytes);
  std::vector<MatmulAlgorithm> found(count);
  if (lt().suggest(handle_, operation_, right_, left_, result_, result_, preference, count, found.data(), &count) != 0)
    return {};
  found.resize(count);
  return found;
}

void Matmul::launch(const MatmulAlgorithm& algorithm, const MatmulBuffers& buffers, void* workspace, void* stream) {
  point_at(buffers);
  float alpha = 1;
  float beta = problem_.has_addend ? 1 : 0;
  check_status(lt().multiply(handle_, operation_, &alpha, buffers.right, right_, buffers.left, left_, &beta,
                             problem_.has_addend ? buffers.addend : buffers.result, result_, buffers.result, result_,
                             &algorithm, workspace, algorithm.workspace_bytes, stream),
               "multiplying matrices");
}

std::string Matmul::identity() const {
  const MatmulProblem& p = problem_;
  return cat("cuBLASLt ", lt().version(), " on ", cuda_driver()->model(p.device), p.is_bfloat16 ? ", bf16 " : ", f16 ",
             p.rows, " x ", p.columns, " x ", p.depth, ", strides ", p.left.stride, p.left.is_by_columns ? "T " : " ",
             p.right.stride, p.right.is_by_columns ? "T" : "", p.has_bias ? ", bias" : "",
             p.has_addend ? ", addend" : "", p.applies_gelu ? ", GELU" : "",
             p.keeps_gelu_input ? " and its input" : "");
}

bool sum_alike(const MatmulAlgorithm& first, const MatmulAlgorithm& second) {
  auto is_whole = [](const MatmulAlgorithm& algorithm) { return attribute_of(algorithm, kSplitCount) == 1; };
  return is_whole(first) && is_whole(second) && attribute_of(first, kAlgorithmId) == attribute_of(second, kAlgorithmId);
}

}  // namespace fulmen::kernels
