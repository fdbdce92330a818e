// What a dense mask adds to a score. Its elements are of a type such as `fm_bf16`, or are one of these two.

struct fm_no_mask { typedef u8 Stored; };
struct fm_bool { typedef u8 Stored; };

template <class M>
struct fm_bias {
  typedef typename M::Stored Item;
  fm_strided<const Item> items;
  float fill;  // For a false element.

  __device__ Item load(i64 offset) const { return load(M{}, offset); }
  __device__ float widen(Item item) const { return widen(M{}, item); }

  template <class Any> __device__ Item load(Any, i64 offset) const { return items.first[offset]; }
  __device__ Item load(fm_no_mask, i64) const { return 0; }
  template <class E> __device__ float widen(E, Item item) const { return E::widen(item); }
  __device__ float widen(fm_bool, Item item) const { return item ? 0 : fill; }
  __device__ float widen(fm_no_mask, Item) const { return 0; }
};
