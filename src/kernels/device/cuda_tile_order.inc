// The order in which blocks take the tiles of a matrix. It goes down the columns of a band of `kBand` rows of tiles, so
// that those in work at one time share their operands in the L2 cache. A band starts on the side where the last ended.
template <u32 kBand>
struct fm_tile_order {
  const u32 rows, columns;

  struct Place { u32 row, column; };

  __device__ u32 count() const { return rows * columns; }

  __device__ Place locate(u32 tile) const {
    const u32 band = tile / (kBand * columns), within = tile % (kBand * columns);
    const u32 height = min(kBand, rows - band * kBand), column = within / height;
    return {band * kBand + within % height, band % 2 == 0 ? column : columns - 1 - column};
  }
};
