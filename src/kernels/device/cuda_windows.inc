// The windows of a convolution, on an image of a half type whose channels are last.

struct fm_window_axis { i32 results, taps, stride, padding, dilation; };

// They are numbered as the result's pixels are.
struct fm_windows {
  fm_window_axis rows, columns;

  struct Pixel { i32 image, row, column; };

  __device__ Pixel first_of(u32 window) const {
    const u32 line = window / columns.results;
    return {(i32)(line / rows.results), (i32)(line % rows.results) * rows.stride - rows.padding,
            (i32)(window % columns.results) * columns.stride - columns.padding};
  }
  __device__ Pixel offset_of(u32 tap) const { return {0, (i32)(tap / columns.taps) * rows.dilation, (i32)(tap % columns.taps) * columns.dilation}; }
};

struct fm_image {
  const u16* elements;
  i32 images, rows, columns, channels;
  i64 image_pitch, row_pitch, column_pitch;

  // Null outside the image.
  __device__ const u16* find(fm_windows::Pixel corner, fm_windows::Pixel offset) const {
    const u32 row = corner.row + offset.row, column = corner.column + offset.column;
    const bool is_inside = corner.image < images && row < rows && column < columns;
    return is_inside ? elements + corner.image * image_pitch + row * row_pitch + column * column_pitch : nullptr;
  }
};
