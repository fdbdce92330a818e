// How the producer of `cuda_matmul.inc` reads its operands. A step of 64 along K lies within one tap, and a plain matmul
// has one tap. In a convolution, row m of A is window m.
#include "kernels/device/cuda_windows.inc"

// Eight neighbouring elements of a line.
typedef fm_vector<u16, 8, 16> fm_results;

// What the third dimension of an operand is, if it has one.
enum fm_stack {
  fm_flat,
  fm_of_taps,
  fm_of_matrices,
  fm_of_lines,  // It repeats the second, which lets a box end with the task's part of K.
};

struct fm_cursor { i32 first, matrix, first_depth, depth; };

FM_INLINE fm_cursor fm_seek(const fm_task& task, i32 first) { return {first, task.matrix, task.first_depth, task.depth}; }

// Each kind of operand has a `seek`, which prepares for the tile from line `first` of M or N, and a `fill`, which brings
// one step of that. Each of the `kSharers` blocks that share a tile copies some of its lines for all.
template <int kSide, int kSharers, bool kIsKMajor, fm_stack kStack>
struct fm_mapped_matrix {
  static constexpr int kBytes = kSide * fm_line_bytes, kBoxes = kIsKMajor ? 1 : kSide / fm_panel_side;
  const fm_tensor_map& map;

  __device__ fm_cursor seek(const fm_task& task, i32 first) const { return fm_seek(task, first); }

  __device__ void fill(u32 tile, fm_cursor cursor, i32 tap, i32 depth, u32 barrier) const {
    const u32 line = blockIdx.x % kSharers * ((kIsKMajor ? kSide : fm_panel_side) / kSharers);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const u32 target = tile + box * fm_panel_bytes + line * fm_line_bytes;
      const i32 outer = (kIsKMajor ? cursor.first : depth) + line, inner = kIsKMajor ? depth : cursor.first + box * fm_panel_side;
      if constexpr (kStack == fm_flat) {
        fm_copy_box<kSharers>(target, map, outer, inner, barrier);
      } else if constexpr (kStack == fm_of_lines) {
        // A short step starts before line 0, where TMA gives zeros.
        const i32 missing = max(depth + fm_panel_side - cursor.depth, 0);
        fm_copy_box<kSharers>(target, map, cursor.first_depth + depth, line - missing, inner, barrier);
      } else {
        fm_copy_box<kSharers>(target, map, kStack == fm_of_taps ? tap : cursor.matrix, outer, inner, barrier);
      }
    }
  }

  __device__ void prefetch(fm_cursor cursor, i32 depth) const {
#pragma unroll
    for (int box = 0; kStack == fm_flat && box < kBoxes; ++box)
      fm_prefetch_box(map, kIsKMajor ? cursor.first : depth, kIsKMajor ? depth : cursor.first + box * fm_panel_side);
  }
};

template <int kSide, int kSharers>
struct fm_mapped_image {
  const fm_tensor_map& map;
  fm_windows windows;

  __device__ u32 line() const { return blockIdx.x % kSharers * (kSide / kSharers); }
  __device__ fm_windows::Pixel seek(const fm_task&, i32 first) const { return windows.first_of(first + line()); }
  __device__ void fill(u32 tile, fm_windows::Pixel first, i32 tap, i32 depth, u32 barrier) const {
    const fm_windows::Pixel offset = windows.offset_of(tap);
    fm_copy_pixels<kSharers>(tile + line() * fm_line_bytes, map, first.image, first.row, first.column, depth, offset.row, offset.column, barrier);
  }
};

// The same columns of two weights, side by side.
template <class B>
struct fm_two_weights {
  B first, second;

  __device__ fm_cursor seek(const fm_task& task, i32 column) const { return fm_seek(task, column); }
  __device__ void fill(u32 tile, fm_cursor cursor, i32 tap, i32 depth, u32 barrier) const {
    first.fill(tile, cursor, tap, depth, barrier);
    second.fill(tile + B::kBytes, cursor, tap, depth, barrier);
  }
  __device__ void prefetch(fm_cursor cursor, i32 depth) const { first.prefetch(cursor, depth), second.prefetch(cursor, depth); }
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
template <int kSide, bool kIsKMajor, fm_stack kStack>
struct fm_unaligned_matrix {
  static constexpr int kBytes = kSide * fm_line_bytes;
  const u16* elements;
  i32 lines, length;
  i64 stride, pitch;

  __device__ fm_cursor seek(const fm_task& task, i32 first) const { return fm_seek(task, first); }

  __device__ void fill(u32 tile, fm_cursor cursor, i32 tap, i32 depth, u32) const {
    const i32 outer = kIsKMajor ? cursor.first : cursor.first_depth + depth;
    const i32 end = kStack == fm_of_lines ? cursor.first_depth + cursor.depth : lines;
    const u16* matrix = elements + (kStack == fm_of_taps ? tap : kStack == fm_of_matrices ? cursor.matrix : 0) * pitch;
    auto line_at = [&](i32 line) { return outer + line < end ? matrix + (outer + line) * stride : nullptr; };
    if constexpr (kIsKMajor) return fm_copy_lines<kSide>(tile, line_at, depth, length);
#pragma unroll 1
    for (int panel = 0; panel < kSide / fm_panel_side; ++panel)
      fm_copy_lines<fm_panel_side>(tile + panel * fm_panel_bytes, line_at, cursor.first + panel * fm_panel_side, length);
  }

  __device__ void prefetch(fm_cursor, i32) const {}
};

template <int kSide>
struct fm_unaligned_image {
  fm_image image;
  fm_windows windows;

  __device__ i32 seek(const fm_task&, i32 first) const { return first; }
  __device__ void fill(u32 tile, i32 first, i32 tap, i32 depth, u32) const {
    auto line_at = [&](i32 line) { return image.find(windows.first_of(first + line), windows.offset_of(tap)); };
    fm_copy_lines<kSide>(tile, line_at, depth, image.channels);
  }
};
