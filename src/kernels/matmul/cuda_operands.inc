// The operands of one of the matmuls that share a kernel and their input.

template <class E>
struct fm_dense_weight {
  const typename E::Stored* weight;
  i64 stride;  // Of the dimension that is not contiguous.
};

template <class P>
struct fm_packed_weight {
  const u8* codes;
  const typename P::Scale* scales;
  const i32* factor;
};

template <class E, class Weight>
struct fm_operands : Weight {
  const typename E::Stored* bias;
  i64 bias_row_stride, bias_column_stride;
  typename E::Stored* result;

  __device__ float bias_at(i32 row, i32 column) const {
    return bias == nullptr ? 0 : E::widen(bias[row * bias_row_stride + column * bias_column_stride]);
  }
};

template <class E> using fm_dense_operands = fm_operands<E, fm_dense_weight<E>>;
template <class E, class P> using fm_packed_operands = fm_operands<E, fm_packed_weight<P>>;
