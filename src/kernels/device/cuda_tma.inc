// Hopper's tensor memory accelerator (TMA), and the mbarriers that say when its copies have arrived.
// Shared memory is named by 32-bit addresses.

// The driver's description of a tensor. It must be a `__grid_constant__` parameter of the kernel.
struct alignas(64) fm_tensor_map { u64 opaque[16]; };

FM_INLINE u32 fm_shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// True in one thread of a warp. Under any other condition, the compiler wraps each copy in a loop over the threads.
FM_INLINE bool fm_is_elected() {
  u32 is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

FM_INLINE void fm_prefetch_map(const fm_tensor_map& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// A copy to the same place in each of a cluster's `kBlocks` blocks. Its text takes the operands from the fifth on.
#define FM_COPY_TENSOR(kind, coordinates, ...)                                                                                     \
  if constexpr (kBlocks == 1) {                                                                                                    \
    asm volatile("cp.async.bulk.tensor." kind ".mbarrier::complete_tx::bytes [%0], [%1, " coordinates ";"                          \
                 ::"r"(target), "l"(&map), "r"(barrier), "n"(0), __VA_ARGS__ : "memory");                                          \
  } else {                                                                                                                         \
    asm volatile("cp.async.bulk.tensor." kind ".mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, " coordinates ", %3;"   \
                 ::"r"(target), "l"(&map), "r"(barrier), "h"((u16)((1 << kBlocks) - 1)), __VA_ARGS__ : "memory");                  \
  }

// Copies a box of a matrix, with zeros where it lies outside.
template <int kBlocks>
FM_INLINE void fm_copy_box(u32 target, const fm_tensor_map& map, i32 outer, i32 inner, u32 barrier) {
  FM_COPY_TENSOR("2d.shared::cluster.global", "{%4, %5}], [%2]", "r"(inner), "r"(outer))
}

// The same for a matrix that is one of many.
template <int kBlocks>
FM_INLINE void fm_copy_box(u32 target, const fm_tensor_map& map, i32 matrix, i32 outer, i32 inner, u32 barrier) {
  FM_COPY_TENSOR("3d.shared::cluster.global", "{%4, %5, %6}], [%2]", "r"(inner), "r"(outer), "r"(matrix))
}
template <int kBlocks = 1>
FM_INLINE void fm_copy_box(u32 target, const fm_tensor_map& map, i32 batch, i32 matrix, i32 outer, i32 inner, u32 barrier) {
  FM_COPY_TENSOR("4d.shared::cluster.global", "{%4, %5, %6, %7}], [%2]", "r"(inner), "r"(outer), "r"(matrix), "r"(batch))
}

// Copies one pixel from each of several successive windows (im2col): the one at these offsets from its window's corner.
template <int kBlocks>
FM_INLINE void fm_copy_pixels(u32 target, const fm_tensor_map& map, i32 image, i32 row, i32 column, i32 channel, u16 row_offset, u16 column_offset,
                              u32 barrier) {
  FM_COPY_TENSOR("4d.shared::cluster.global.im2col", "{%4, %5, %6, %7}], [%2], {%8, %9}", "r"(channel), "r"(column), "r"(row), "r"(image),
                 "h"(column_offset), "h"(row_offset))
}

// Here and below, addresses and counts of bytes are multiples of 16.
FM_INLINE void fm_copy_bytes(u32 target, const void* source, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(target), "l"(source), "r"(bytes), "r"(barrier) : "memory");
}

// Starts adding floats to global memory, each atomically. The source is in use until this thread's `fm_await_sources`.
FM_INLINE void fm_add_floats(float* target, u32 source, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\ncp.async.bulk.commit_group;"
               ::"l"(target), "r"(source), "r"(bytes) : "memory");
}
FM_INLINE void fm_await_sources() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

FM_INLINE void fm_prefetch_bytes(const void* address, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

FM_INLINE void fm_prefetch_box(const fm_tensor_map& map, i32 outer, i32 inner) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(inner), "r"(outer));
}

// A barrier for all threads of a cluster.
template <bool kPublishesStores>
FM_INLINE void fm_meet_cluster() {
  if constexpr (kPublishesStores) asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
  else asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// From the shared memory of a block in the cluster.
FM_INLINE float4 fm_load_from_block(u32 block, u32 address) {
  float4 floats;
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
               : "=f"(floats.x), "=f"(floats.y), "=f"(floats.z), "=f"(floats.w) : "r"(address), "r"(block));
  return floats;
}

// TMA and wgmma see this thread's ordinary stores to shared memory only after this.
FM_INLINE void fm_fence_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

FM_INLINE void fm_arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

// Waits for the end of the phase that has this parity. A new mbarrier counts as having ended an odd one.
FM_INLINE void fm_wait_for_phase(u32 barrier, u32 parity) {
  u32 has_ended;
  do {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(has_ended) : "r"(barrier), "r"(parity) : "memory");
  } while (!has_ended);
}

// One thread's place in a ring of stages, which producers fill and consumers empty. A stage has an mbarrier for each
// of those. The `kBlocks` blocks of a cluster copy into each other's stages, so a stage is empty once it is so in all.
template <int kStages, int kBlocks>
struct fm_pipeline {
  static constexpr int kBytes = 16 * kStages;
  const u32 barriers;
  u32 stage = 0, parity = 0;

  __device__ u32 full(u32 which) const { return barriers + 8 * which; }
  __device__ u32 empty(u32 which) const { return barriers + 8 * (kStages + which); }

  // Every thread of the cluster calls it. The counts are those of one block and one stage.
  __device__ void initialize(u32 producer_threads, u32 consumer_warps) const {
    if (threadIdx.x < kStages) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(full(threadIdx.x)), "r"(producer_threads) : "memory");
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(empty(threadIdx.x)), "r"(consumer_warps * kBlocks) : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    if constexpr (kBlocks > 1) fm_meet_cluster<false>();
  }

  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
  __device__ void skip(u32 count) {
    parity ^= (stage + count) / kStages % 2;
    stage = (stage + count) % kStages;
  }

  __device__ void wait_until_empty() const { fm_wait_for_phase(empty(stage), parity ^ 1); }
  __device__ void wait_until_full() const { fm_wait_for_phase(full(stage), parity); }

  // The stage will be full once TMA has brought this much.
  __device__ void expect(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full(stage)), "r"(bytes) : "memory");
  }

  // This thread has filled its part of the stage with ordinary stores.
  __device__ void publish() const { fm_fence_stores(), fm_arrive(full(stage)); }

  // This warp has finished with a stage.
  __device__ void release(u32 which) const {
    const u32 lane = threadIdx.x % 32;
    if (lane >= kBlocks) return;
    if constexpr (kBlocks == 1) {
      fm_arrive(empty(which));
    } else {
      asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
                   ::"r"(empty(which)), "r"(lane) : "memory");
    }
  }

  // A producer ends with this, since no block may end while others are still to arrive at its mbarriers.
  __device__ void drain() {
    for (int n = 0; kBlocks > 1 && n < kStages; ++n, advance()) wait_until_empty();
  }
};
