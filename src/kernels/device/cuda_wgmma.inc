// Hopper's warpgroup matrix instruction (wgmma), and the tiles in shared memory that it reads.

// A panel is 64 lines of 64 half-precision elements, aligned to 1024 bytes. A tile is a row of panels.
constexpr int fm_panel_side = 64, fm_line_bytes = 128, fm_panel_bytes = fm_panel_side * fm_line_bytes;

// Where sixteen bytes of a line lie in a panel, by the hardware's 128-byte swizzle.
FM_INLINE u32 fm_swizzle(u32 line, u32 vector) { return line * fm_line_bytes + (vector ^ line % 8) * 16; }

// The descriptor of a tile's `k`th sixteen elements along K. Its lines run along K, or else along M or N. Panels of one
// column may be stacked into one of `kLines`.
template <bool kIsKMajor, int kLines = fm_panel_side>
FM_INLINE u64 fm_describe(u32 tile, int k) {
  constexpr u64 kSwizzled = 1ull << 62, kEightLines = (u64)(8 * fm_line_bytes / 16) << 32;
  constexpr u32 kNextPanel = kLines * fm_line_bytes / 16;
  return kSwizzled | kEightLines | (u32)((tile & 0x3FFFF) / 16 + (kIsKMajor ? k / 4 * kNextPanel + k % 4 * 2 : (kNextPanel << 16) + k * fm_line_bytes));
}

// The instruction names each of its registers, which no template can do.
#define FM_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FM_NAMES_32 FM_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FM_NAMES_48 FM_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FM_NAMES_64 FM_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FM_NAMES_80 FM_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define FM_NAMES_96 FM_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define FM_NAMES_128 FM_NAMES_96 ", " "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define FM_SUMS_4(n) "+f"(sums[n]), "+f"(sums[n + 1]), "+f"(sums[n + 2]), "+f"(sums[n + 3])
#define FM_SUMS_FROM(n) FM_SUMS_4(n), FM_SUMS_4(n + 4), FM_SUMS_4(n + 8), FM_SUMS_4(n + 12)
#define FM_SUMS_16 FM_SUMS_FROM(0)
#define FM_SUMS_32 FM_SUMS_16, FM_SUMS_FROM(16)
#define FM_SUMS_48 FM_SUMS_32, FM_SUMS_FROM(32)
#define FM_SUMS_64 FM_SUMS_48, FM_SUMS_FROM(48)
#define FM_SUMS_80 FM_SUMS_64, FM_SUMS_FROM(64)
#define FM_SUMS_96 FM_SUMS_80, FM_SUMS_FROM(80)
#define FM_SUMS_128 FM_SUMS_96, FM_SUMS_FROM(96), FM_SUMS_FROM(112)
#define FM_WGMMA_START(type, columns, count, adds)                                                                      \
  "{ .reg .pred p; setp.ne.u32 p, %" #adds ", 0; wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." #type "." #type \
  " {" FM_NAMES_##count "}, "
#define FM_WGMMA(type, columns, count, n1, n2, n3, n4, n5, n6)                                                                     \
  template <bool kIsAKMajor, bool kIsBKMajor>                                                                                      \
  FM_INLINE void fm_wgmma(fm_##type, float (&sums)[count], u64 a, u64 b, bool adds = true) {                                       \
    asm volatile(FM_WGMMA_START(type, columns, count, count) "%" #n1 ", %" #n2 ", p, 1, 1, %" #n3 ", %" #n4 "; }"                  \
                 : FM_SUMS_##count : "r"((u32)adds), "l"(a), "l"(b), "n"(kIsAKMajor ? 0 : 1), "n"(kIsBKMajor ? 0 : 1));            \
  }                                                                                                                                \
  template <bool kIsBKMajor>                                                                                                       \
  FM_INLINE void fm_wgmma(fm_##type, float (&sums)[count], const u32* a, u64 b, bool adds = true) {                                \
    asm volatile(FM_WGMMA_START(type, columns, count, count)                                                                       \
                 "{%" #n1 ", %" #n2 ", %" #n3 ", %" #n4 "}, %" #n5 ", p, 1, 1, %" #n6 "; }"                                        \
                 : FM_SUMS_##count : "r"((u32)adds), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kIsBKMajor ? 0 : 1)); \
  }
#define FM_WGMMAS(type)                              \
  FM_WGMMA(type, 32, 16, 17, 18, 19, 20, 21, 22)     \
  FM_WGMMA(type, 64, 32, 33, 34, 35, 36, 37, 38)     \
  FM_WGMMA(type, 96, 48, 49, 50, 51, 52, 53, 54)     \
  FM_WGMMA(type, 128, 64, 65, 66, 67, 68, 69, 70)    \
  FM_WGMMA(type, 160, 80, 81, 82, 83, 84, 85, 86)    \
  FM_WGMMA(type, 192, 96, 97, 98, 99, 100, 101, 102) \
  FM_WGMMA(type, 256, 128, 129, 130, 131, 132, 133, 134)

// fm_wgmma starts adding a product of 64 rows and depth 16 to a warpgroup's sums. Each warp has sixteen rows.
// A thread's sum n is in row lane / 4 + n / 2 % 2 * 8 of those, and in column n / 4 * 8 + lane % 4 * 2 + n % 2.
// Unless it `adds`, it overwrites the sums. A is a descriptor, or four pairs of halves that lie as eight such sums do.
FM_WGMMAS(bf16)
FM_WGMMAS(f16)

// These enclose a group of instructions.
FM_INLINE void fm_begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FM_INLINE void fm_commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kGroupsLeft>
FM_INLINE void fm_await_wgmmas() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeft) : "memory"); }

// Keeps the compiler from moving what reads or writes the sums past a fence or a wait.
template <int kCount>
FM_INLINE void fm_pin(float (&sums)[kCount]) {
#pragma unroll
  for (int n = 0; n < kCount; ++n) asm volatile("" : "+f"(sums[n])::"memory");
}
template <int kCount>
FM_INLINE void fm_pin(u32 (&pairs)[kCount]) {
#pragma unroll
  for (int n = 0; n < kCount; ++n) asm volatile("" : "+r"(pairs[n])::"memory");
}

// A warp stores up to 64 columns of its sums, which its threads hold as pairs of halves, in sixteen lines of a panel.
FM_INLINE void fm_store_pairs(u32 lines, const u32* pairs, int columns = fm_panel_side) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (int n = 0; n < columns / 16; ++n, pairs += 4) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(lines + fm_swizzle(lane % 16, 2 * n + lane / 16)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
  }
}

// The shuffle tells the compiler that a warp agrees on it, which keeps descriptors in uniform registers.
FM_INLINE u32 fm_warp() { return __shfl_sync(0xFFFFFFFF, threadIdx.x / 32, 0); }
