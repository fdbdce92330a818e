// Copies many blocks of memory in one launch. Each thread block takes one chunk of one of them.
struct Transfer {
  const char* source;
  char* target;
  unsigned long long bytes;
  unsigned long long end_chunk;
};
struct Transfers {
  Transfer items[FM_MOST_TRANSFERS];
};
struct alignas(16) Wide {
  unsigned long long halves[2];
};

#if __CUDA_ARCH__ >= 700 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1107
#define FM_GRID_CONSTANT __grid_constant__
#else
#define FM_GRID_CONSTANT
#endif

extern "C" __global__ void fulmen_copy_tensors(const FM_GRID_CONSTANT Transfers all) {
  int which = 0;
  while (all.items[which].end_chunk <= blockIdx.x) ++which;
  const Transfer item = all.items[which];
  unsigned long long begin = (blockIdx.x - (which == 0 ? 0 : all.items[which - 1].end_chunk)) * FM_CHUNK_BYTES;
  const char* source = item.source + begin;
  char* target = item.target + begin;
  unsigned bytes = item.bytes - begin < FM_CHUNK_BYTES ? item.bytes - begin : FM_CHUNK_BYTES;
  unsigned wide = ((unsigned long long)source | (unsigned long long)target) % sizeof(Wide) == 0 ? bytes / sizeof(Wide) : 0;
#pragma unroll 4
  for (unsigned i = threadIdx.x; i < wide; i += blockDim.x) ((Wide*)target)[i] = ((const Wide*)source)[i];
  for (unsigned i = wide * sizeof(Wide) + threadIdx.x; i < bytes; i += blockDim.x) target[i] = source[i];
}
