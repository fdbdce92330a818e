// Which tiles of attention's scores a mask leaves, and the order in which persistent blocks visit them.
//
// A tile has 128 queries and 128 keys. The forward pass goes by queries: its lines are a tile's rows, and a task is a row
// of tiles in one head. The backward pass goes by keys: its lines are columns, and a task is a column of tiles in all the
// heads that share those keys. A mask is called as `mask(batch, head, query, key)`, only for positions that exist.

constexpr int fm_tile_side = 128, fm_tile_words = 4 * fm_tile_side;

// The kind of a tile is one of the first three, with `fm_scored` if the score function changes a score that is kept.
constexpr u32 fm_empty = 0, fm_full = 1, fm_partial = 2, fm_scored = 4;

struct fm_attention_sizes {
  i32 batches, heads, key_heads, queries, keys;
  i32 mask_batches, mask_heads;  // 1 where the mask is the same for all.

  __device__ u32 group() const { return (u32)heads / key_heads; }
  __device__ u32 query_tiles() const { return (u32)(queries + fm_tile_side - 1) / fm_tile_side; }
  __device__ u32 key_tiles() const { return (u32)(keys + fm_tile_side - 1) / fm_tile_side; }
  __device__ u32 mask_slice(u32 batch, u32 head) const { return (mask_batches == 1 ? 0 : batch) * mask_heads + (mask_heads == 1 ? 0 : head); }

  // Numbers the tiles of all heads, whatever they share.
  __device__ u64 tile_of_head(u32 batch, u32 head, u32 query, u32 key) const {
    return ((u64)(batch * heads + head) * query_tiles() + query / fm_tile_side) * key_tiles() + key / fm_tile_side;
  }
};

// Each warp of a block of 256 threads finds out whether one query sees no key. It looks near the diagonal first.
template <class Mask>
FM_INLINE void fm_find_blind_queries(const fm_attention_sizes& sizes, Mask mask, u8* blind) {
  const u32 row = blockIdx.x * 8 + threadIdx.x / 32, slice = row / sizes.queries, query = row % sizes.queries;
  fm_await_inputs();
  if (slice >= sizes.mask_batches * sizes.mask_heads) return;
  const u32 diagonal = max((i32)query + sizes.keys - sizes.queries, 0) / fm_tile_side;
  bool sees = false;
  for (u32 step = 0; step < sizes.key_tiles() && !sees; ++step) {
    const i32 first = (diagonal + step) % sizes.key_tiles() * fm_tile_side + threadIdx.x % 32;
#pragma unroll
    for (int n = 0; n < fm_tile_side; n += 32) sees |= mask(slice / sizes.mask_heads, slice % sizes.mask_heads, query, min(first + n, sizes.keys - 1));
    sees = __any_sync(0xFFFFFFFF, sees);
  }
  if (threadIdx.x % 32 == 0) blind[row] = !sees;
}

// The place along a line of the score that wgmma gives to thread `quarter` of four as its `bit`th.
FM_INLINE i32 fm_place_of_bit(i32 quarter, i32 bit) { return 2 * quarter + bit / 2 * 8 + bit % 2; }

// The mask at those 32 places from `first`. Beyond the edges it is 0.
template <bool kIsByKeys, bool kHasEdge, class Mask>
FM_INLINE u32 fm_mask_word(const fm_attention_sizes& sizes, Mask mask, i32 batch, i32 head, i32 line, i32 first, i32 quarter) {
  const i32 lines = kIsByKeys ? sizes.keys : sizes.queries, length = kIsByKeys ? sizes.queries : sizes.keys;
  const i32 inner_line = kHasEdge ? min(line, lines - 1) : line;
  u32 word = 0;
#pragma unroll(kHasEdge ? 8 : 32)
  for (int bit = 0; bit < 32; ++bit) {
    const i32 place = first + fm_place_of_bit(quarter, bit), inner = kHasEdge ? min(place, length - 1) : place;
    const bool is_kept = kIsByKeys ? mask(batch, head, inner, inner_line) : mask(batch, head, inner_line, inner);
    word |= (u32)(is_kept & (inner == place)) << bit;
  }
  return inner_line == line ? word : 0;
}

// A block of `fm_tile_words` threads stores the words of one tile of one head.
template <bool kIsByKeys, class Mask>
FM_INLINE void fm_pack_tile(const fm_attention_sizes& sizes, Mask mask, u32* words) {
  const u32 slice = blockIdx.x / sizes.key_tiles() / sizes.query_tiles();
  const i32 query = blockIdx.x / sizes.key_tiles() % sizes.query_tiles() * fm_tile_side, key = blockIdx.x % sizes.key_tiles() * fm_tile_side;
  const i32 line = kIsByKeys ? threadIdx.x % fm_tile_side : threadIdx.x / 4, quarter = kIsByKeys ? threadIdx.x / fm_tile_side : threadIdx.x % 4;
  fm_await_inputs();
  words[(u64)blockIdx.x * fm_tile_words + 4 * line + quarter] =
      fm_mask_word<kIsByKeys, true>(sizes, mask, slice / sizes.heads, slice % sizes.heads, (kIsByKeys ? key : query) + line, kIsByKeys ? query : key, quarter);
}

// A tile as a task meets it. `head` is that of the queries, and the flags include the tile's kind.
struct alignas(16) fm_visit {
  static constexpr u32 kIsLast = 8, kIsSecondPart = 16;
  i32 batch, head, query, key;
  u32 tile, flags;
};

// Where registers hold only half of a head's features, every task comes in two parts.
template <bool kIsByKeys, int kParts = 1>
struct fm_tasks {
  static constexpr int kSortingThreads = 512;

  const fm_attention_sizes sizes;
  const u8* kinds;  // Null if there is no mask.

  // A mask that works by adding -inf lets a NaN through. Then this says for each `operand_tile` whether it must be
  // visited even if it is empty. Otherwise it is null.
  const u8* nonfinite;

  struct Task { u32 batch, first_head, part, own; };

  __device__ u32 heads() const { return kIsByKeys ? sizes.key_heads : sizes.heads; }
  __device__ u32 group() const { return kIsByKeys ? sizes.group() : 1; }
  __device__ u32 across() const { return kIsByKeys ? sizes.key_tiles() : sizes.query_tiles(); }
  __device__ u32 length() const { return kIsByKeys ? sizes.query_tiles() : sizes.key_tiles(); }
  __device__ u32 count() const { return sizes.batches * heads() * kParts * across(); }

  __device__ Task task(u32 number) const {
    const u32 slice = number / across() / kParts;
    return {slice / heads(), slice % heads() * group(), number / across() % kParts, number % across()};
  }

  __device__ u32 tile(u32 batch, u32 head, u32 own, u32 other) const { return (sizes.mask_slice(batch, head) * length() + other) * across() + own; }

  // Numbers the tiles of keys or, by keys, those of queries.
  __device__ u32 operand_tile(u32 batch, u32 head, u32 other) const {
    return (kIsByKeys ? batch * sizes.heads + head : batch * sizes.key_heads + head / sizes.group()) * length() + other;
  }

  // A block of `fm_tile_words` threads finds the kind of one tile, and the words of a partial one unless `words` is null.
  // `is_scored` is called like a mask.
  template <class Mask, class IsScored>
  __device__ void classify(Mask mask, IsScored is_scored, u8* new_kinds, u32* words) const {
    const u32 slice = blockIdx.x / across() / length(), batch = slice / sizes.mask_heads, head = slice % sizes.mask_heads;
    const i32 own = blockIdx.x % across() * fm_tile_side, other = blockIdx.x / across() % length() * fm_tile_side;
    const i32 query = kIsByKeys ? other : own, key = kIsByKeys ? own : other;
    // Neighbouring threads take neighbouring keys, which is how masks are stored.
    const i32 line = threadIdx.x % fm_tile_side, quarter = threadIdx.x / fm_tile_side;
    fm_await_inputs();
    u32 word, scored;
    if (query + fm_tile_side <= sizes.queries && key + fm_tile_side <= sizes.keys) {
      word = fm_mask_word<true, false>(sizes, mask, batch, head, key + line, query, quarter);
      scored = fm_mask_word<true, false>(sizes, is_scored, batch, head, key + line, query, quarter);
    } else {
      word = fm_mask_word<true, true>(sizes, mask, batch, head, key + line, query, quarter);
      scored = fm_mask_word<true, true>(sizes, is_scored, batch, head, key + line, query, quarter);
    }
    const u32 kind = !__syncthreads_or(word != 0) ? fm_empty : __syncthreads_and(word == ~0u) ? fm_full : fm_partial;
    const bool has_scored = __syncthreads_or((scored & word) != 0);
    if (threadIdx.x == 0) new_kinds[blockIdx.x] = kind | (has_scored ? fm_scored : 0);
    if (kind != fm_partial || words == nullptr) return;
    words += (u64)blockIdx.x * fm_tile_words;
    if constexpr (kIsByKeys) words[4 * line + quarter] = word;
    else words[threadIdx.x] = fm_mask_word<false, true>(sizes, mask, batch, head, query + threadIdx.x / 4, key, threadIdx.x % 4);
  }

  __device__ u32 count_tiles(u32 number) const {
    const Task counted = task(number);
    const u32 distinct = sizes.mask_heads == 1 ? 1 : group();
    u32 tiles = 0;
    for (u32 head = counted.first_head; head < counted.first_head + distinct; ++head) {
#pragma unroll 16
      for (u32 other = 0; other < length(); ++other) tiles += kinds[tile(counted.batch, head, counted.own, other)] != fm_empty;
    }
    return tiles * (group() / distinct);
  }

  // Each block sorts a section, of about `wanted` tasks, by their tiles. Its heads are then in work together, and stay in
  // the L2 cache. The work falls in the last section and changes direction in each before it, so that it never jumps.
  __device__ void sort(u32 wanted, u32* order) const {
    __shared__ u32 counts[kSortingThreads], places[kSortingThreads];
    const u32 slices = count() / across(), sections = min(max((count() + wanted / 2) / wanted, 1), slices);
    if (blockIdx.x >= sections) return;
    const u32 begin = (u64)slices * blockIdx.x / sections * across(), end = (u64)slices * (blockIdx.x + 1) / sections * across();
    const u32 width = length() * group() / kSortingThreads + 1;
    auto bin = [&](u32 number) {
      const u32 rising = count_tiles(number) / width;
      return (sections - blockIdx.x) % 2 == 0 ? rising : kSortingThreads - 1 - rising;
    };
    counts[threadIdx.x] = 0;
    fm_await_inputs();
    __syncthreads();
    for (u32 number = begin + threadIdx.x; number < end; number += kSortingThreads) atomicAdd(&counts[bin(number)], 1);
    __syncthreads();
    u32 place = begin;
    for (u32 earlier = 0; counts[threadIdx.x] != 0 && earlier < threadIdx.x; ++earlier) place += counts[earlier];
    places[threadIdx.x] = place;
    __syncthreads();
    for (u32 number = begin + threadIdx.x; number < end; number += kSortingThreads) order[atomicAdd(&places[bin(number)], 1)] = number;
  }

  // Blocks take the sorted tasks back and forth, which evens out their work with no counter to share or to clear.
  FM_INLINE u32 place(u32 round) { return round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x); }
  __device__ u32 rounds() const { return count() / gridDim.x + (place(count() / gridDim.x) < count()); }

  // One of a task's tiles, as a lane has found it.
  struct Sighting {
    u32 head, other, kind;

    __device__ Sighting of_lane(u32 lane) const {
      return {__shfl_sync(0xFFFFFFFF, head, lane), __shfl_sync(0xFFFFFFFF, other, lane), __shfl_sync(0xFFFFFFFF, kind, lane)};
    }
  };

  // A warp looks at 32 of them from the `first` on. Gives the lanes whose tile must be visited.
  __device__ u32 look(const Task& task, u32 first, Sighting& seen) const {
    const u32 own_place = first + threadIdx.x % 32, place = min(own_place, length() * group() - 1);
    seen.head = task.first_head + (kIsByKeys ? place / length() : 0), seen.other = kIsByKeys ? place % length() : place;
    const bool is_inside = ((kIsByKeys ? seen.other : task.own) + 1) * fm_tile_side <= sizes.queries &&
                           ((kIsByKeys ? task.own : seen.other) + 1) * fm_tile_side <= sizes.keys;
    seen.kind = kinds != nullptr ? kinds[tile(task.batch, seen.head, task.own, seen.other)] : fm_scored | (is_inside ? fm_full : fm_partial);
    const bool is_needed = (seen.kind != fm_empty) | (nonfinite != nullptr && nonfinite[operand_tile(task.batch, seen.head, seen.other)]);
    return __ballot_sync(0xFFFFFFFF, is_needed && place == own_place);
  }

  __device__ fm_visit visit_of(const Task& task, u32 head, u32 other, u32 flags) const {
    const i32 query = (kIsByKeys ? other : task.own) * fm_tile_side, key = (kIsByKeys ? task.own : other) * fm_tile_side;
    return {(i32)task.batch, (i32)head, query, key, tile(task.batch, head, task.own, other), flags | task.part * fm_visit::kIsSecondPart};
  }

  // A whole warp calls `visit` for the tiles of the block's tasks. A task without any gets an empty one.
  // `order` may be null.
  template <class Visit>
  __device__ void walk(const u32* order, Visit visit) const {
    for (u32 round = 0; place(round) < count(); ++round) {
      const Task walked = task(order != nullptr ? order[place(round)] : place(round));
      // Each tile waits here until it is known whether another follows.
      Sighting waiting{walked.first_head, 0, fm_empty}, seen;
      bool is_waiting = false;
      for (u32 first = 0; first < length() * group(); first += 32) {
        for (u32 lanes = look(walked, first, seen); lanes != 0; lanes &= lanes - 1, is_waiting = true) {
          if (is_waiting) visit(visit_of(walked, waiting.head, waiting.other, waiting.kind));
          waiting = seen.of_lane(__ffs(lanes) - 1);
        }
      }
      visit(visit_of(walked, waiting.head, waiting.other, waiting.kind | fm_visit::kIsLast));
    }
  }
};

// Where a kernel gets the words of a partial tile: from those that were kept, from the mask again, or without one from the edges.
struct fm_edge_words {
  template <bool kIsByKeys>
  __device__ u32 word(const fm_attention_sizes& sizes, const fm_visit& visit, i32 line) const {
    const i32 left = (kIsByKeys ? sizes.queries : sizes.keys) - ((kIsByKeys ? visit.query : visit.key) & -fm_tile_side) - threadIdx.x % 4 * 2;
    const i32 bits = left <= 0 ? 0 : left / 8 * 2 + min(left % 8, 2);
    const bool exists = kIsByKeys ? visit.key + line < sizes.keys : visit.query + line < sizes.queries;
    return !exists ? 0 : bits >= 32 ? ~0u : (1u << bits) - 1;
  }
};
struct fm_kept_words {
  const u32* words;

  template <bool kIsByKeys>
  __device__ u32 word(const fm_attention_sizes&, const fm_visit& visit, i32 line) const {
    return words[(u64)visit.tile * fm_tile_words + 4 * line + threadIdx.x % 4];
  }
};
template <class Mask>
struct fm_computed_words {
  Mask mask;

  template <bool kIsByKeys>
  __device__ u32 word(const fm_attention_sizes& sizes, const fm_visit& visit, i32 line) const {
    const i32 own = kIsByKeys ? visit.key : visit.query, other = kIsByKeys ? visit.query : visit.key;
    return fm_mask_word<kIsByKeys, true>(sizes, mask, visit.batch, visit.head, own + line, other & -fm_tile_side, threadIdx.x % 4);
  }
};
template <class Mask>
FM_INLINE fm_computed_words<Mask> fm_compute_words(Mask mask) { return {mask}; }

// [batch, head, position, feature], of a half type. Its features are neighbours, and its strides multiples of eight.
template <class T, bool kIsAligned = true>
struct fm_heads {
  T* first;
  i64 batch_stride, head_stride, stride;
  i32 positions, features;

  __device__ T* row(i32 batch, i32 head, i32 position) const { return first + batch * batch_stride + head * head_stride + position * stride; }

  // Eight features, or zeros beyond the edges.
  __device__ fm_words load(i32 batch, i32 head, i32 position, i32 feature) const {
    return position < positions && feature < features ? fm_load_words<kIsAligned>(row(batch, head, position) + feature) : fm_words{};
  }
};

// A block of 256 threads finds out whether a tile of keys that some task would skip, or its values, has a NaN or an infinity.
template <class E, int kFeatures, class Keys, class Values>
FM_INLINE void fm_find_nonfinite_keys(const fm_tasks<false>& tasks, const Keys& keys, const Values& values, u8* nonfinite) {
  const fm_attention_sizes& sizes = tasks.sizes;
  const u32 other = blockIdx.x % tasks.length(), slice = blockIdx.x / tasks.length(), batch = slice / sizes.key_heads, head = slice % sizes.key_heads;
  fm_await_inputs();
  bool is_skipped = false;
  for (u32 n = threadIdx.x; n < tasks.across() * sizes.group(); n += 256)
    is_skipped |= tasks.kinds[tasks.tile(batch, head * sizes.group() + n / tasks.across(), n % tasks.across(), other)] == fm_empty;
  float zero = 0;
  if (__syncthreads_or(is_skipped)) {
#pragma unroll 4
    for (u32 n = 0; n < fm_tile_side * kFeatures / 8; n += 256) {
      const i32 key = other * fm_tile_side + (n + threadIdx.x) / (kFeatures / 8), feature = (n + threadIdx.x) % (kFeatures / 8) * 8;
      const fm_words of_key = keys.load(batch, head, key, feature), of_value = values.load(batch, head, key, feature);
#pragma unroll
      for (int l = 0; l < 8; ++l) zero += fmaf(E::lane(of_key, l), 0, E::lane(of_value, l) * 0);
    }
  }
  const bool has_any = __syncthreads_or(zero != 0);
  if (threadIdx.x == 0) nonfinite[blockIdx.x] = has_any;
}
