// What sm_80 has for moving tiles: asynchronous copies to shared memory, and loads from there for `mma.sync`.

// Copies zeros unless the source `exists`. Its address must be valid even so.
template <int kBytes>
FM_INLINE void fm_copy_async(void* target, const void* source, bool exists) {
  const u32 address = (u32)__cvta_generic_to_shared(target), bytes = exists ? kBytes : 0;
  if constexpr (kBytes == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(bytes) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(source), "r"(bytes), "n"(kBytes) : "memory");
}

// Those of this thread.
FM_INLINE void fm_await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four blocks of 8 x 8 halves. Each thread gives the address of one row, and gets a pair from each block.
template <bool kTransposes>
FM_INLINE fm_words fm_load_blocks(const void* row) {
  const u32 address = (u32)__cvta_generic_to_shared(row);
  fm_words words;
#define FM_LOAD_BLOCKS(options)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" options ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3]) : "r"(address) : "memory")
  if constexpr (kTransposes) FM_LOAD_BLOCKS(".trans");
  else FM_LOAD_BLOCKS("");
  return words;
}

// Atomically, each by itself.
FM_INLINE void fm_add_two(float* target, float first, float second) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(target), "f"(first), "f"(second));
#else
  asm volatile("red.global.add.f32 [%0], %1;\nred.global.add.f32 [%0 + 4], %2;" ::"l"(target), "f"(first), "f"(second));
#endif
}
