// Enough of CUDA for generated kernels to run on the CPU, as for sm_90. Each thread of a block is a fiber.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __CUDA_ARCH__ 900
#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

using std::min;
using Word = uint32_t;

static struct { Word x; } threadIdx, blockIdx;

namespace fibers {

struct Barrier {
  int waiting = 0, round = 0;
};

static jmp_buf scheduler, places[1024];
static Barrier block, warps[32];
static int count, finished;
static bool is_finished[1024];
static std::function<void()> body;

static void yield() {
  if (_setjmp(places[threadIdx.x]) == 0) _longjmp(scheduler, 1);
}

static void wait(Barrier& barrier, int members) {
  int round = barrier.round;
  if (++barrier.waiting == members) barrier = {0, round + 1};
  while (barrier.round == round) yield();
}

static void start() {
  yield();
  body();
  is_finished[threadIdx.x] = true;
  ++finished;
  _longjmp(scheduler, 1);
}

static void launch(int blocks, int threads, std::function<void()> kernel) {
  constexpr size_t kStack = 1 << 16;
  static std::vector<char> stacks(1024 * kStack);
  static ucontext_t context;
  body = kernel;
  count = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = finished = 0; threadIdx.x < count; ++threadIdx.x) {
      is_finished[threadIdx.x] = false;
      getcontext(&context);
      context.uc_stack = {.ss_sp = &stacks[threadIdx.x * kStack], .ss_size = kStack};
      makecontext(&context, start, 0);
      if (_setjmp(scheduler) == 0) setcontext(&context);
    }
    for (threadIdx.x = 0; finished < count; threadIdx.x = (threadIdx.x + 1) % count) {
      if (!is_finished[threadIdx.x] && _setjmp(scheduler) == 0) _longjmp(places[threadIdx.x], 1);
    }
  }
}

// `read` gets the value of each thread of this one's warp.
template <class T, class Read>
auto exchange(T value, Read read) {
  static T values[1024];
  values[threadIdx.x] = value;
  wait(warps[threadIdx.x / 32], 32);
  auto result = read(values + threadIdx.x / 32 * 32, threadIdx.x % 32);
  wait(warps[threadIdx.x / 32], 32);
  return result;
}

}  // namespace fibers

inline void __syncthreads() { fibers::wait(fibers::block, fibers::count); }
template <class T>
T __shfl_xor_sync(Word, T value, int distance) {
  return fibers::exchange(value, [&](T* warp, int lane) { return warp[lane ^ distance]; });
}
template <class T>
T __shfl_sync(Word, T value, Word source, int width) {
  return fibers::exchange(value, [&](T* warp, int lane) { return warp[lane / width * width + source % width]; });
}

template <class T>
T __shfl_up_sync(Word, T value, int distance, int width) {
  return fibers::exchange(value,
                          [&](T* warp, int lane) { return warp[lane % width < distance ? lane : lane - distance]; });
}

template <class T>
void atomicAdd(T* address, T x) {
  *address += x;
}
// Other threads get a turn first, so that some attempts fail.
template <class T>
T atomicCAS(T* address, T expected, T wanted) {
  fibers::yield();
  return *address == expected ? std::exchange(*address, wanted) : *address;
}

inline Word __float_as_uint(float x) { return std::bit_cast<Word>(x); }
inline float __uint_as_float(Word x) { return std::bit_cast<float>(x); }
inline double __longlong_as_double(int64_t x) { return std::bit_cast<double>(x); }
inline Word __umulhi(Word a, Word b) { return uint64_t{a} * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return static_cast<unsigned __int128>(a) * b >> 64; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline void __assertfail(...) { abort(); }

inline Word __byte_perm(Word low, Word high, Word choices) {
  Word result = 0;
  for (int n = 0; n < 4; ++n) result |= ((uint64_t{high} << 32 | low) >> 8 * (choices >> 4 * n & 7) & 0xFF) << 8 * n;
  return result;
}

// The instructions of PTX, by their names.
namespace ptx {
inline void ex2_approx_ftz_f32(float& x) { x = std::exp2(x); }
inline void rcp_approx_ftz_f32(float& x) { x = 1 / x; }

inline float from_bf16(Word x) { return __uint_as_float(x << 16); }
inline Word to_bf16(float x) { return (__float_as_uint(x) + 0x7FFF + (__float_as_uint(x) >> 16 & 1)) >> 16; }
inline float from_f16(uint16_t x) {
  return std::ldexp((x & 1023) + (x & 0x7C00 ? 1024 : 0), std::max(x >> 10 & 31, 1) - 25) * (x >> 15 ? -1 : 1);
}

// For finite numbers.
inline Word narrowed(float x, int exponent_bits, int mantissa_bits, Word largest) {
  int least = 2 - (1 << (exponent_bits - 1));
  int exponent = x == 0 ? least : std::max(std::ilogb(x), least);
  Word code = std::nearbyint(std::ldexp(std::abs(x), mantissa_bits - exponent)) + ((exponent - least) << mantissa_bits);
  return min(code, largest) | std::signbit(x) << (exponent_bits + mantissa_bits);
}

inline void cvt_rn_bf16x2_f32(Word& pair, float high, float low) { pair = to_bf16(high) << 16 | to_bf16(low); }
inline void cvt_f32_f16(float& wide, uint16_t x) { wide = from_f16(x); }
inline void cvt_rn_f16_f32(uint16_t& half, float x) { half = narrowed(x, 5, 10, 0x7C00); }
inline void cvt_rn_satfinite_e4m3x2_f32(uint16_t& pair, float x) { pair = narrowed(x, 4, 3, 0x7E) * 0x101; }
inline void cvt_rn_satfinite_e5m2x2_f32(uint16_t& pair, float x) { pair = narrowed(x, 5, 2, 0x7B) * 0x101; }
inline void cvt_rn_f16x2_e4m3x2(Word& pair, uint16_t codes) {
  auto widen = [](int code) {
    return narrowed(std::ldexp((code & 7) + (code & 0x78 ? 8 : 0), std::max(code >> 3 & 15, 1) - 10), 5, 10, 0x7C00) |
           (code & 0x80) << 8;
  };
  pair = widen(codes >> 8) << 16 | widen(codes & 0xFF);
}
inline void max_NaN_f32(float& a, float b) { a = a > b || a != a ? a : b; }
inline void min_NaN_f32(float& a, float b) { a = a < b || a != a ? a : b; }

inline void lop3_b32(Word& x, Word mask, Word set) { x = (x & mask) | set; }  // The one table that kernels use.

inline void fma_rn_bf16x2(Word& a, Word b, Word c) {
  auto half = [&](int shift) { return fmaf(from_bf16(a >> shift), from_bf16(b >> shift), from_bf16(c >> shift)); };
  cvt_rn_bf16x2_f32(a, half(16), half(0));
}

inline void red_global_add_noftz_bf16(uint16_t* address, uint16_t x) {
  *address = to_bf16(from_bf16(*address) + from_bf16(x));
}
inline void red_global_add_noftz_f16(uint16_t* address, uint16_t x) {
  cvt_rn_f16_f32(*address, from_f16(*address) + from_f16(x));
}
inline void red_global_add_v2_f32(float* address, float a, float b) {
  if (reinterpret_cast<uintptr_t>(address) % 8 != 0) abort();
  address[0] += a, address[1] += b;
}
inline void red_global_add_v4_f32(float* address, float a, float b, float c, float d) {
  if (reinterpret_cast<uintptr_t>(address) % 16 != 0) abort();
  address[0] += a, address[1] += b, address[2] += c, address[3] += d;
}

inline void ld_global_L1(Word& a, Word& b, Word& c, Word& d, const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % 16 != 0) abort();
  const auto* words = static_cast<const Word*>(address);
  a = words[0], b = words[1], c = words[2], d = words[3];
}

// Four neighbouring threads hold two rows of A, eight apart, and a column of B. Each has two results in both rows.
template <class E>
void mma(E, float& d0, float& d1, float& d2, float& d3, Word a0, Word a1, Word a2, Word a3, Word b0, Word b1) {
  struct Fragments {
    Word a[4], b[2];
  };
  float* sums[] = {&d0, &d1, &d2, &d3};
  fibers::exchange(Fragments{{a0, a1, a2, a3}, {b0, b1}}, [&](Fragments* warp, int lane) {
    for (int n = 0; n < 4; ++n) {
      for (int k = 0; k < 16; ++k) {
        Word a = warp[lane / 4 * 4 + k % 8 / 2].a[k / 8 * 2 + n / 2];
        Word b = warp[(lane % 4 * 2 + n % 2) * 4 + k % 8 / 2].b[k / 8];
        *sums[n] += E::widen(a >> k % 2 * 16) * E::widen(b >> k % 2 * 16);
      }
    }
    return 0;
  });
}

}  // namespace ptx
