// Copies the windows of an image whose channels are last, each in the order [channels, rows, columns].
// A thread takes eight channels of one window, and a block's threads together give one stretch of the result.
#include "kernels/device/cuda_windows.inc"

template <int kThreads, int kTaps, bool kIsAligned>
FM_INLINE void fm_unfold(const fm_image& image, const fm_windows& windows, u16* result) {
  __shared__ fm_words staged[kThreads * kTaps];
  const u32 vectors = image.channels / 8;
  const i64 first = (i64)blockIdx.x * kThreads, task = first + threadIdx.x;
  const fm_windows::Pixel corner = windows.first_of(task / vectors);
  fm_words taps[kTaps] = {};
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    const u16* pixel = image.find(corner, windows.offset_of(tap));
    if (pixel != nullptr) taps[tap] = fm_load_words<kIsAligned>(pixel + task % vectors * 8);
  }
#pragma unroll
  for (int vector = 0; vector < kTaps; ++vector) {
    fm_words words;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int low = vector * 8 + word * 2, high = low + 1;
      const u32 selector = (low / kTaps % 2 == 0 ? 0x10 : 0x32) | (high / kTaps % 2 == 0 ? 0x5400 : 0x7600);
      words.at[word] = __byte_perm(taps[low % kTaps].at[low / kTaps / 2], taps[high % kTaps].at[high / kTaps / 2], selector);
    }
    staged[threadIdx.x * kTaps + vector] = words;
  }
  __syncthreads();
  const i64 left = ((i64)image.images * windows.rows.results * windows.columns.results * vectors - first) * kTaps;
#pragma unroll
  for (int place = threadIdx.x; place < kThreads * kTaps; place += kThreads) {
    if (place < left) ((fm_words*)result)[first * kTaps + place] = staged[place];
  }
}
