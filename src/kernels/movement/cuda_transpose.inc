// Stores this block's tile of a matrix of bytes into the transpose. Neighbouring threads write neighbouring words.
template <int kSide, int kPitch, i64 kRows, i64 kColumns>
FM_INLINE void fm_store_transposed(const u8* tile, u8* result) {
  const i32 down = threadIdx.x % (kSide / 4) * 4, across = threadIdx.x / (kSide / 4) * 4;
  const i64 row = blockIdx.x / (u32)(kColumns / kSide) * kSide + down;
  const i64 column = blockIdx.x % (u32)(kColumns / kSide) * kSide + across;
  u32 words[4];
#pragma unroll
  for (int n = 0; n < 4; ++n) words[n] = *(const u32*)(tile + (down + n) * kPitch + across);
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const u32 choice = n | (n + 4) << 4;
    *(u32*)(result + (column + n) * kRows + row) =
        __byte_perm(__byte_perm(words[0], words[1], choice), __byte_perm(words[2], words[3], choice), 0x5410);
  }
}
