// Depthwise convolutions of images whose channels are last, and their gradients.
//
// A thread takes a *tile* of neighbouring results in `kLanes` channels, and reads each source once for the whole tile.
// Neighbouring threads take a *slab* of channels, about one cache line of them, and then the next tile down. So the
// sources that tiles have in common come from the L1 cache.

// One dimension of the image. Result `r` multiplies tap `k` by the source `(r * kStride + k * kDilation - kPadding) /
// kSpread`, if that is a whole number. A spread gives the gradient of a stride. The tile is a multiple of it.
template <int kTileSize, int kTapCount, int kStride, int kDilation, int kPadding, int kSpread>
struct fm_axis {
  static constexpr int kTile = kTileSize, kTaps = kTapCount;
  static constexpr int kReach = (kTaps - 1) * kDilation;

  // A tile reads `kSources` from `kFirst` on, and the next tile those that are `kStep` further.
  static constexpr int kStep = kTile * kStride / kSpread;
  static constexpr int kFirst = ((kReach < 0 ? kReach : 0) - kPadding) / kSpread;
  static constexpr int kSources = ((kTile - 1) * kStride + (kReach < 0 ? 0 : kReach) - kPadding) / kSpread - kFirst + 1;

  // These count within a tile, and give -1 where there is none.
  FM_INLINE int source(int result, int tap) {
    const int place = result * kStride + tap * kDilation - kPadding;
    return place % kSpread == 0 ? place / kSpread - kFirst : -1;
  }
  FM_INLINE int tap(int result, int source) {
    const int place = (source + kFirst) * kSpread + kPadding - result * kStride, tap = place / kDilation;
    return place % kDilation == 0 && tap >= 0 && tap < kTaps ? tap : -1;
  }
};

template <class E, class Vector>
FM_INLINE void fm_set_lane(E, Vector& vector, int lane, float x) { vector.set(lane, E::narrow(x)); }
template <class Vector>
FM_INLINE void fm_set_lane(fm_bf16, Vector& vector, int lane, float x) { vector.set_bf16(lane, x); }

// `Index` is unsigned, so that a place before an image's first row or column counts as one beyond its last.
template <class E, class Index, int kChannels, int kSlab, int kLanes, bool kIsAligned, class Rows, class Columns>
struct fm_depthwise {
  typedef typename E::Stored T;
  typedef fm_vector<T, kLanes, kLanes * sizeof(T)> Results;
  static constexpr int kSlabThreads = kSlab / kLanes, kSlabs = kChannels / kSlab, kTaps = Rows::kTaps * Columns::kTaps;

  struct Floats { float at[kLanes]; };
  struct Image { const T* first; i64 rows, columns, image_stride, row_stride, column_stride; };
  struct Tile { Index image, row, column; };  // The last two count tiles.

  const Image source;
  const Index images, rows, columns;  // Of the results.
  const Index tile_rows = (rows + Rows::kTile - 1) / Rows::kTile, tile_columns = (columns + Columns::kTile - 1) / Columns::kTile;

  __device__ fm_depthwise(Image source, Index images, Index rows, Index columns) : source(source), images(images), rows(rows), columns(columns) {}

  // Calls `finish(element, results)` for each vector of the thread's tile.
  template <class Finish>
  __device__ __forceinline__ void convolve(const float* taps, Finish finish) const {
    const Index thread = (Index)blockIdx.x * blockDim.x + threadIdx.x;
    Tile tile = tile_at(thread / kSlabThreads);
    const i32 channel = tile.image % kSlabs * kSlab + thread % kSlabThreads * kLanes;
    tile.image /= kSlabs;
    if (tile.image >= images) return;
    Floats sums[Rows::kTile][Columns::kTile] = {};
    for_each_product(tile, channel, [&](int row, int column, int tap, const Floats& x) __attribute__((always_inline)) {
      add_product(sums[row][column], x, load<fm_f32>(taps + channel + tap * kChannels, true));
    });
    const Index first_row = tile.row * Rows::kTile, first_column = tile.column * Columns::kTile;
    const i64 corner = (((i64)tile.image * rows + first_row) * columns + first_column) * kChannels + channel;
#pragma unroll
    for (int row = 0; row < Rows::kTile; ++row) {
#pragma unroll
      for (int column = 0; column < Columns::kTile; ++column) {
        Results results;
#pragma unroll
        for (int l = 0; l < kLanes; ++l) fm_set_lane(E(), results, l, sums[row][column].at[l]);
        if (first_row + row < rows && first_column + column < columns) finish(corner + ((i64)row * columns + column) * kChannels, results);
      }
    }
  }

  // The gradient of the taps, as `parts` terms. A block makes one for one slab, and the order of its sum is fixed.
  template <int kThreads>
  __device__ __forceinline__ void sum_pixels(const Image& cotangent, u32 parts, float* result) const {
    constexpr int kWorkers = kThreads / kSlabThreads;
    const u32 part = blockIdx.x / kSlabs, slab = blockIdx.x % kSlabs;
    const i32 channel = slab * kSlab + threadIdx.x % kSlabThreads * kLanes;
    Floats sums[kTaps] = {};
#pragma unroll 1
    for (Index number = part * kWorkers + threadIdx.x / kSlabThreads; number < images * tile_rows * tile_columns; number += parts * kWorkers) {
      const Tile tile = tile_at(number);
      Floats factors[Rows::kTile][Columns::kTile];
#pragma unroll
      for (int row = 0; row < Rows::kTile; ++row)
        load_line(factors[row], cotangent, tile.image, tile.row * Rows::kTile, row, tile.column * Columns::kTile, 0, channel);
      for_each_product(tile, channel, [&](int row, int column, int tap, const Floats& x) __attribute__((always_inline)) {
        add_product(sums[tap], x, factors[row][column]);
      });
    }
    add_workers<kWorkers>(sums, result + (i64)part * kTaps * kChannels + slab * kSlab);
  }

 private:
  __device__ __forceinline__ Tile tile_at(Index number) const {
    const Index strip = number / tile_rows;
    return {strip / tile_columns, number % tile_rows, strip % tile_columns};
  }

  FM_INLINE void add_product(Floats& sum, const Floats& a, const Floats& b) {
#pragma unroll
    for (int l = 0; l < kLanes; ++l) sum.at[l] = fmaf(a.at[l], b.at[l], sum.at[l]);
  }

  template <class Element>
  FM_INLINE Floats load(const typename Element::Stored* address, bool is_inside) {
    constexpr int kItem = sizeof(*address), kBytes = kLanes * kItem < 16 ? kLanes * kItem : 16;
    typedef fm_vector<typename Element::Stored, kLanes, kIsAligned ? kBytes : kItem> Vector;
    Vector vector = {};
    if (is_inside) vector = *(const Vector*)address;
    Floats floats;
#pragma unroll
    for (int l = 0; l < kLanes; ++l) floats.at[l] = Element::widen(vector.get(l));
    return floats;
  }

  // Neighbouring pixels from (`row + down`, `column + across`) on, with zeros outside the image.
  template <int kCount>
  FM_INLINE void load_line(Floats (&line)[kCount], const Image& image, Index which, Index row, int down, Index column, int across, i32 channel) {
    const T* corner = image.first + (which * image.image_stride + row * image.row_stride + column * image.column_stride + channel);
#pragma unroll
    for (int each = 0; each < kCount; ++each) {
      const bool is_inside = (Index)(row + down) < (Index)image.rows && (Index)(column + (across + each)) < (Index)image.columns;
      line[each] = load<E>(corner + (down * image.row_stride + (across + each) * image.column_stride), is_inside);
    }
  }

  // Calls `visit(row, column, tap, source)`. The compiler drops the loads that nothing uses.
  template <class Visit>
  __device__ __forceinline__ void for_each_product(const Tile& tile, i32 channel, Visit visit) const {
#pragma unroll
    for (int down = 0; down < Rows::kSources; ++down) {
      Floats line[Columns::kSources];
      load_line(line, source, tile.image, tile.row * Rows::kStep, Rows::kFirst + down, tile.column * Columns::kStep, Columns::kFirst, channel);
#pragma unroll
      for (int row = 0; row < Rows::kTile; ++row) {
        if (Rows::tap(row, down) < 0) continue;
#pragma unroll
        for (int tap = 0; tap < Columns::kTaps; ++tap) {
#pragma unroll
          for (int column = 0; column < Columns::kTile; ++column) {
            if (Columns::source(column, tap) >= 0) visit(row, column, Rows::tap(row, down) * Columns::kTaps + tap, line[Columns::source(column, tap)]);
          }
        }
      }
    }
  }

  // The sums of a few taps at a time pass through shared memory.
  template <int kWorkers>
  FM_INLINE void add_workers(const Floats (&sums)[kTaps], float* result) {
    constexpr int kMost = 40 / kLanes, kChunk = kTaps < kMost ? kTaps : kMost;
    __shared__ __align__(16) Floats shared[kChunk][kWorkers * kSlabThreads];
#pragma unroll
    for (int first = 0; first < kTaps; first += kChunk) {
      if (first > 0) __syncthreads();
#pragma unroll
      for (int tap = 0; tap < kChunk; ++tap) {
        if (first + tap < kTaps) shared[tap][threadIdx.x] = sums[first + tap];
      }
      __syncthreads();
#pragma unroll 1
      for (i32 each = threadIdx.x; each < (kTaps - first < kChunk ? kTaps - first : kChunk) * kSlab; each += kWorkers * kSlabThreads) {
        const float* terms = (const float*)shared[each / kSlab] + each % kSlab;
        float sum = 0;
#pragma unroll
        for (int worker = 0; worker < kWorkers; ++worker) sum += terms[worker * kSlab];
        result[(i64)(first + each / kSlab) * kChannels + each % kSlab] = sum;
      }
    }
  }
};
