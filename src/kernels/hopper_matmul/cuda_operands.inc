// How the producer of `cuda_hopper.inc` reads its operands. A step of 64 along K lies within one tap, and a plain matmul
// has one tap. In a convolution, row m of A is window m.
#include "kernels/device/cuda_windows.inc"

// Eight neighbouring elements of a line.
typedef fm_vector<u16, 8, 16> fm_results;

// Each kind of operand has a `seek`, which prepares for the tile from line `first` of M or N, and a `fill`, which brings
// one step of that. Each of the `kSharers` blocks that share a tile copies some of its lines for all.
template <int kSide, int kSharers, bool kIsKMajor, bool kHasTaps>
struct fm_mapped_matrix {
  static constexpr bool kUsesTma = true;
  const fm_tensor_map& map;

  __device__ i32 seek(i32 first) const { return first; }
  __device__ void fill(u32 tile, i32 first, i32 tap, i32 depth, u32 barrier) const {
    const u32 line = blockIdx.x % kSharers * ((kIsKMajor ? kSide : fm_panel_side) / kSharers);
    tile += line * fm_line_bytes;
    if constexpr (kHasTaps) {
      fm_copy_box<kSharers>(tile, map, tap, first + line, depth, barrier);
    } else if constexpr (kIsKMajor) {
      fm_copy_box<kSharers>(tile, map, first + line, depth, barrier);
    } else {
#pragma unroll
      for (int panel = 0; panel < kSide / fm_panel_side; ++panel)
        fm_copy_box<kSharers>(tile + panel * fm_panel_bytes, map, depth + line, first + panel * fm_panel_side, barrier);
    }
  }
};

template <int kSide, int kSharers>
struct fm_mapped_image {
  static constexpr bool kUsesTma = true;
  const fm_tensor_map& map;
  fm_windows windows;

  __device__ u32 line() const { return blockIdx.x % kSharers * (kSide / kSharers); }
  __device__ fm_windows::Pixel seek(i32 first) const { return windows.first_of(first + line()); }
  __device__ void fill(u32 tile, fm_windows::Pixel first, i32 tap, i32 depth, u32 barrier) const {
    const fm_windows::Pixel offset = windows.offset_of(tap);
    fm_copy_pixels<kSharers>(tile + line() * fm_line_bytes, map, first.image, first.row, first.column, depth, offset.row, offset.column, barrier);
  }
};

// Without TMA, the producer's 128 threads copy `kLines` lines from element `start` on. A line may be null, for zeros.
template <int kLines, class Line>
FM_INLINE void fm_copy_lines(u32 tile, Line line_at, i32 start, i32 length) {
  start += threadIdx.x % 8 * 8;
#pragma unroll 1
  for (i32 line = threadIdx.x / 8; line < kLines; line += 16) {
    const u16* source = line_at(line);
    fm_results elements;
#pragma unroll
    for (int l = 0; l < 8; ++l) elements.set(l, source != nullptr && start + l < length ? source[start + l] : 0);
    *(fm_results*)__cvta_shared_to_generic(tile + fm_swizzle(line, threadIdx.x % 8)) = elements;
  }
}

// These two stand in for operands whose addresses are not aligned as TMA needs.
template <int kSide, bool kIsKMajor>
struct fm_unaligned_matrix {
  static constexpr bool kUsesTma = false;
  const u16* elements;
  i32 lines, length;
  i64 stride, tap_stride;

  __device__ i32 seek(i32 first) const { return first; }
  __device__ void fill(u32 tile, i32 first, i32 tap, i32 depth, u32) const {
    const i32 outer = kIsKMajor ? first : depth;
    auto line_at = [&](i32 line) { return outer + line < lines ? elements + (outer + line) * stride + tap * tap_stride : nullptr; };
    if constexpr (kIsKMajor) return fm_copy_lines<kSide>(tile, line_at, depth, length);
#pragma unroll 1
    for (int panel = 0; panel < kSide / fm_panel_side; ++panel)
      fm_copy_lines<fm_panel_side>(tile + panel * fm_panel_bytes, line_at, first + panel * fm_panel_side, length);
  }
};

template <int kSide>
struct fm_unaligned_image {
  static constexpr bool kUsesTma = false;
  fm_image image;
  fm_windows windows;

  __device__ i32 seek(i32 first) const { return first; }
  __device__ void fill(u32 tile, i32 first, i32 tap, i32 depth, u32) const {
    auto line_at = [&](i32 line) { return image.find(windows.first_of(first + line), windows.offset_of(tap)); };
    fm_copy_lines<kSide>(tile, line_at, depth, image.channels);
  }
};
