#include "ir/type.h"

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "symbolic/assumptions.h"

namespace fulmen {
namespace {

// `stride_less` where a wrong answer does no harm, and so is not worth a guard.
bool seems_less(const Expr& a, const Expr& b) {
  std::optional<bool> known = known_stride_less(a, b);
  return known ? *known : a.estimate() < b.estimate();
}

bool is_empty(const Shape& sizes) { return std::ranges::count(sizes, 0) > 0; }

// Positive if `outer` should be the inner one of the two dimensions. The first operand with an opinion decides.
int compare_dims(const Shape& sizes, const std::vector<Shape>& strides, int inner, int outer) {
  auto less = sizes[inner] == 1 || sizes[outer] == 1 ? seems_less : stride_less;
  for (const Shape& stride : strides) {
    if (stride[inner] == 0 || stride[outer] == 0) continue;
    if (less(stride[inner], stride[outer])) return -1;
    if (less(stride[outer], stride[inner]) || less(sizes[outer], sizes[inner])) return 1;
  }
  return 0;
}

// Eager's ordering: an insertion sort that steps over undecided pairs.
Dims order_following(const Shape& sizes, const std::vector<Shape>& strides) {
  Dims order = all_dims(static_cast<int>(sizes.size()));
  std::reverse(order.begin(), order.end());
  for (int next = 1; next < static_cast<int>(order.size()); ++next) {
    int moving = next;
    for (int earlier = next - 1; earlier >= 0; --earlier) {
      int verdict = compare_dims(sizes, strides, order[earlier], order[moving]);
      if (verdict < 0) break;
      if (verdict == 0) continue;
      std::swap(order[earlier], order[moving]);
      moving = earlier;
    }
  }
  std::reverse(order.begin(), order.end());
  return order;
}

bool has_order(const TensorType& type, const Dims& order) {
  return same_layout(type, {type.dtype, type.device, type.sizes, dense_strides(type.sizes, order)});
}

Shape current_values(const Shape& shape) {
  Shape values;
  for (const Expr& item : shape) values.emplace_back(current_value(item));
  return values;
}

TensorType current_type(const TensorType& type) {
  return {type.dtype, type.device, current_values(type.sizes), current_values(type.strides)};
}

// Sizes that both shapes have are set aside, so that only the others are tied together.
bool decide_same_count(const Shape& a, const Shape& b) {
  Shape only_a = a;
  Shape only_b;
  for (const Expr& size : b) {
    auto found = std::ranges::find(only_a, size);
    if (found == only_a.end()) {
      only_b.push_back(size);
    } else {
      only_a.erase(found);
    }
  }
  if (current_value(product(only_a)) == current_value(product(only_b))) decide_equal(product(only_a), product(only_b));
  return decide_equal(product(a), product(b));
}

// Makes the coincidences that allow a view in this call into conditions, until its form shows that it is one.
void assume_runs_of_this_call(const TensorType& type, const Shape& sizes) {
  auto assume_if_true = [&](const Expr& a, const Expr& b) {
    if (current_value(a) == current_value(b) && !view_strides(type, sizes)) decide_equal(a, b);
  };
  for (const Expr& size : type.sizes) assume_if_true(size, 0);
  for (const Expr& size : type.sizes) assume_if_true(size, 1);
  for (int dim = type.rank() - 1, inner = -1; dim >= 0; --dim) {
    if (type.sizes[dim] == 1) continue;
    if (inner >= 0) assume_if_true(type.strides[dim], type.strides[inner] * type.sizes[inner]);
    inner = dim;
  }
  for (const Expr& size : sizes) assume_if_true(size, 1);
  for (auto old_end = type.sizes.begin(); old_end != type.sizes.end(); ++old_end) {
    for (auto new_end = sizes.begin(); new_end != sizes.end(); ++new_end) {
      assume_if_true(product({type.sizes.begin(), old_end}), product({sizes.begin(), new_end}));
    }
  }
}

}  // namespace

Expr product(const Shape& sizes) { return std::accumulate(sizes.begin(), sizes.end(), Expr(1), std::multiplies<>()); }

Expr TensorType::numel() const { return product(sizes); }

Dims all_dims(int rank) {
  Dims dims(rank);
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

Shape dense_strides(const Shape& sizes, const Dims& order) {
  Shape strides(sizes.size());
  Expr step = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides[*dim] = step;
    if (sizes[*dim] != 0) step = step * sizes[*dim];
  }
  return strides;
}

Shape contiguous_strides(const Shape& sizes) { return dense_strides(sizes, all_dims(static_cast<int>(sizes.size()))); }

TensorType contiguous_type(DType dtype, Device device, Shape sizes) {
  Shape strides = contiguous_strides(sizes);
  return {dtype, device, std::move(sizes), std::move(strides)};
}

Dims memory_order(const TensorType& type) {
  Dims order = all_dims(type.rank());
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return seems_less(type.strides[b], type.strides[a]); });
  return order;
}

bool same_layout(const TensorType& a, const TensorType& b) {
  if (is_empty(a.sizes)) return true;
  for (int dim = 0; dim < a.rank(); ++dim) {
    if (a.sizes[dim] != 1 && a.strides[dim] != b.strides[dim]) return false;
  }
  return true;
}

bool is_contiguous(const TensorType& type) { return has_order(type, all_dims(type.rank())); }

bool is_dense(const TensorType& type) {
  if (is_empty(type.sizes)) return true;
  Dims unplaced = all_dims(type.rank());
  std::erase_if(unplaced, [&](int dim) { return type.sizes[dim] == 1; });
  for (Expr step = 1; !unplaced.empty();) {
    auto next = std::ranges::find_if(unplaced, [&](int dim) { return type.strides[dim] == step; });
    if (next == unplaced.end()) return false;
    step = step * type.sizes[*next];
    unplaced.erase(next);
  }
  return true;
}

Shape elementwise_strides(const Shape& sizes, const std::vector<const TensorType*>& operands) {
  auto all = [&](auto test) { return std::all_of(operands.begin(), operands.end(), test); };
  if (all([&](const TensorType* type) { return type->sizes == sizes; })) {
    const Dims channels_last = {0, 2, 3, 1};
    if (all([](const TensorType* type) { return is_contiguous(*type); })) return contiguous_strides(sizes);
    if (sizes.size() == 4 && all([&](const TensorType* type) { return has_order(*type, channels_last); })) {
      return dense_strides(sizes, channels_last);
    }
    if (all([&](const TensorType* type) { return is_dense(*type) && type->strides == operands[0]->strides; })) {
      return operands[0]->strides;
    }
  }
  std::vector<Shape> broadcast;
  for (const TensorType* type : operands) {
    Shape& strides = broadcast.emplace_back(sizes.size(), 0);
    size_t missing = sizes.size() - type->sizes.size();
    for (int dim = 0; dim < type->rank(); ++dim) {
      if (type->sizes[dim] == sizes[missing + dim]) strides[missing + dim] = type->strides[dim];
    }
  }
  Dims order = order_following(sizes, broadcast);
  Shape strides = dense_strides(sizes, order);
  if (std::ranges::is_sorted(order)) return strides;
  // In any other order, eager's strides are 0 outside an empty dimension.
  auto empty = std::find_if(order.rbegin(), order.rend(), [&](int dim) { return sizes[dim] == 0; });
  if (empty != order.rend()) std::for_each(empty + 1, order.rend(), [&](int dim) { strides[dim] = 0; });
  return strides;
}

Shape preserved_strides(const TensorType& type) {
  return is_dense(type) ? type.strides : dense_strides(type.sizes, order_following(type.sizes, {type.strides}));
}

std::optional<Shape> view_strides(const TensorType& type, const Shape& sizes) {
  if (is_empty(type.sizes)) return type.sizes == sizes ? type.strides : contiguous_strides(sizes);
  if (type.rank() == 0) return Shape(sizes.size(), 1);
  // Each run of dimensions that is contiguous in memory must be covered by a run of the new ones.
  Shape strides(sizes.size());
  int next = static_cast<int>(sizes.size()) - 1;
  for (int dim = type.rank() - 1; dim >= 0;) {
    const Expr& step = type.strides[dim];
    Expr run = type.sizes[dim--];
    while (dim >= 0 && (type.sizes[dim] == 1 || type.strides[dim] == run * step)) run = run * type.sizes[dim--];
    Expr covered = 1;
    for (; next >= 0 && (covered != run || sizes[next] == 1); --next) {
      strides[next] = covered * step;
      covered = covered * sizes[next];
    }
    if (covered != run) return std::nullopt;
  }
  return next < 0 ? std::optional(strides) : std::nullopt;
}

std::optional<Shape> decide_view_strides(const TensorType& type, const Shape& sizes) {
  if (product(sizes) == type.numel()) {
    if (std::optional<Shape> strides = view_strides(type, sizes)) return strides;
  }
  if (!decide_same_count(type.sizes, sizes)) return std::nullopt;
  if (std::optional<Shape> strides = view_strides(type, sizes)) return strides;
  if (!view_strides(current_type(type), current_values(sizes))) return std::nullopt;
  assume_runs_of_this_call(type, sizes);
  return view_strides(type, sizes);
}

// Only an equality can turn a copy into a view, so it is enough that those which fail now go on failing.
bool rule_out_view(const TensorType& from, const TensorType& to) {
  TensorType from_now = current_type(from);
  TensorType to_now = current_type(to);
  if (from.sizes == to.sizes ? same_layout(from_now, to_now) : view_strides(from_now, to_now.sizes).has_value())
    return false;
  auto keep_apart = [](const Expr& a, const Expr& b) {
    if (current_value(a) != current_value(b)) decide_equal(a, b);
  };
  for (int outer = 0; outer < from.rank(); ++outer) {
    if (from.sizes[outer] == 1) continue;
    keep_apart(from.sizes[outer], 1);
    keep_apart(from.strides[outer], 1);
    for (int inner = 0; inner < from.rank(); ++inner) {
      if (inner != outer) keep_apart(from.strides[outer], from.strides[inner] * from.sizes[inner]);
    }
    for (auto end = to.sizes.begin(); from.sizes != to.sizes && end != to.sizes.end(); ++end) {
      keep_apart(product({from.sizes.begin(), from.sizes.begin() + outer}), product({to.sizes.begin(), end}));
    }
  }
  return true;
}

bool is_symbolic(const TensorType& type) {
  return !std::ranges::all_of(type.sizes, &Expr::is_constant) || !std::ranges::all_of(type.strides, &Expr::is_constant);
}

void append(std::string& text, const TensorType& type) {
  text += cat(type.device, " ", short_name(type.dtype), "[", join(type.sizes), "]");
}

}  // namespace fulmen
