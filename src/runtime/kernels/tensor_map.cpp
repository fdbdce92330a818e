#include "runtime/kernels/tensor_map.h"

namespace fulmen::kernels {
namespace {

constexpr int kUint16 = 1;
constexpr int kNoInterleave = 0;
constexpr int kSwizzle128Bytes = 3;
constexpr int kPromoteTo128Bytes = 2;
constexpr int kFillWithZeros = 0;
constexpr uint32_t kBoxLength = 64;
constexpr size_t kMostDimensions = 5;

// Drivers up to 13.1 set a flag in the map of a small image that is valid only for larger ones.
constexpr int kLastDriverWithWrongFlag = 13010;
constexpr uint64_t kLeastBytesForFlag = 128 << 10;
constexpr uint64_t kFlagOfLargeTensors = 1 << 21;

}  // namespace

EncodedMap encode(const CudaDriver& driver, const codegen::TensorMap& map, uint64_t buffer,
                  std::span<const int64_t> parameters) {
  auto value = [&](const Expr& size) { return static_cast<uint64_t>(evaluate(size, parameters)); };
  uint64_t address = buffer + value(map.offset) * sizeof(uint16_t);
  std::array<uint64_t, kMostDimensions> sizes = {value(map.length), value(map.lines)};
  std::array<uint64_t, kMostDimensions> strides = {value(map.stride) * sizeof(uint16_t)};
  for (size_t dim = 0; dim < map.batch_sizes.size(); ++dim) {
    sizes[2 + dim] = value(map.batch_sizes[dim]);
    strides[1 + dim] = value(map.batch_strides[dim]) * sizeof(uint16_t);
  }
  auto rank = static_cast<unsigned>(2 + map.batch_sizes.size());
  std::array<uint32_t, kMostDimensions> box = {kBoxLength, static_cast<uint32_t>(map.box_lines), 1, 1, 1};
  std::array<uint32_t, kMostDimensions> steps = {1, 1, 1, 1, 1};
  EncodedMap encoded{};
  if (map.windows.empty()) {
    driver.check(
        driver.encode_tensor_map(&encoded, kUint16, rank, address, sizes.data(), strides.data(), box.data(),
                                 steps.data(), kNoInterleave, kSwizzle128Bytes, kPromoteTo128Bytes, kFillWithZeros),
        "describing a matrix");
    return encoded;
  }
  std::array<int, 2> lower{};
  std::array<int, 2> upper{};
  for (size_t dim = 0; dim < map.windows.size(); ++dim) {
    lower[dim] = static_cast<int>(-map.windows[dim].padding);
    upper[dim] = static_cast<int>(map.windows[dim].padding - map.windows[dim].span);
    steps[1 + dim] = map.windows[dim].stride;
  }
  driver.check(driver.encode_window_map(&encoded, kUint16, rank, address, sizes.data(), strides.data(), lower.data(),
                                        upper.data(), box[0], box[1], steps.data(), kNoInterleave, kSwizzle128Bytes,
                                        kPromoteTo128Bytes, kFillWithZeros),
               "describing an image");
  uint64_t bytes = sizes[0] * sizeof(uint16_t);
  for (unsigned dim = 1; dim < rank; ++dim) bytes += (sizes[dim] - 1) * strides[dim - 1];
  if (driver.version <= kLastDriverWithWrongFlag && bytes < kLeastBytesForFlag)
    encoded.words[1] &= ~kFlagOfLargeTensors;
  return encoded;
}

}  // namespace fulmen::kernels
