#include "ops/aten/registry.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <sstream>
#include <utility>

#include "base/error.h"
#include "ops/aten/numbers.h"
#include "ops/precision/scaled_product.h"
#include "symbolic/assumptions.h"

namespace fulmen::ops {
namespace {

const Registry& registry() {
  static const Registry* const kRegistry = [] {
    auto* all = new Registry;
    for (auto define : {define_unary, define_binary, define_special, define_activations, define_views, define_factories,
                        define_copies, define_indexing, define_scatters, define_reductions, define_normalizations,
                        define_losses, define_matmuls, define_activation_gradients, define_classification_losses,
                        define_partial_updates, define_image_ops, define_compounds}) {
      define(*all);
    }
    return all;
  }();
  return *kRegistry;
}

MultiRule single(const Rule& rule) {
  return [rule](Builder& b, const Args& args) { return Values{rule(b, args)}; };
}

// Dimension 1 innermost.
Dims channels_last_order(int rank) {
  Dims order = all_dims(rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

// Eager's guess, which favours contiguous where sizes of one leave the layout ambiguous.
bool looks_channels_last(const TensorType& x) {
  if ((x.rank() != 4 && x.rank() != 5) || x.strides[1] == 0 || x.numel() == 0) return false;
  Dims order = channels_last_order(x.rank());
  Expr least = 0;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    if (stride_less(x.strides[*dim], least) || (*dim == 0 && least == x.strides[1])) return false;
    least = x.strides[*dim] * x.sizes[*dim];
  }
  return true;
}

std::set<std::string, std::less<>>& left_to_pytorch() {
  static std::set<std::string, std::less<>> targets;
  return targets;
}

}  // namespace

void Registry::add(std::string_view overloads, OpInfo info) {
  std::istringstream names{std::string(overloads)};
  info.module = "ltorch";
  for (std::string overload; names >> overload;) {
    info.name = overload.substr(0, overload.find('.'));
    info.target = "aten::" + overload;
    FULMEN_CHECK(records.emplace(info.target, info).second, overload, " is defined twice");
  }
}

void Registry::computed(std::string_view overloads, const Rule& rule, const Derivative& derivative) {
  computed_many(overloads, single(rule), derivative);
}

void Registry::computed_many(std::string_view overloads, const MultiRule& rule, const Derivative& derivative) {
  auto decompose = [rule](Builder& b, const Args& args) {
    Values results;
    ValueSet fresh;
    for (const OpRef& op : b.collect([&] { results = rule(b, args); })) {
      if (!op->is(Family::kView)) fresh.insert(op->results.begin(), op->results.end());
      b.append(op);
    }
    for (Value& result : results) {
      if (fresh.erase(result) == 0) result = copy(b, result, preserved_strides(result.type()));
    }
    return results;
  };
  add(overloads, {.family = Family::kComposite, .decompose = decompose, .derivative = derivative});
}

void Registry::computed_with_extras(std::string_view overload, const MultiRule& rule, const Derivative& derivative) {
  computed_many(overload, rule, derivative);
  records.at(cat("aten::", overload)).has_constant_extras = true;
}

void Registry::arithmetic(std::string_view overloads, const Rule& rule) {
  computed(overloads, rule);
  std::istringstream names{std::string(overloads)};
  for (std::string overload; names >> overload;) records.at("aten::" + overload).keeps_host_scalar = true;
}

void Registry::view(std::string_view overloads, const Rule& rule) { view_many(overloads, single(rule)); }

void Registry::view_many(std::string_view overloads, const MultiRule& rule) {
  auto decompose = [rule](Builder& b, const Args& args) {
    Values results = rule(b, args);
    for (Value& result : results) {
      // Even a view of everything is a new tensor object.
      if (result == args[0].tensor()) result = b.emit_one(prims::kPermute, {result, all_dims(result.rank())});
    }
    return results;
  };
  add(overloads, {.family = Family::kComposite, .decompose = decompose});
}

void Registry::copies_of_view(std::string_view overloads) {
  std::istringstream names{std::string(overloads)};
  for (std::string overload; names >> overload;) {
    auto take_views = records.at("aten::" + overload).decompose;
    overload.insert(std::min(overload.find('.'), overload.size()), "_copy");
    computed_many(overload, [take_views](Builder& b, const Args& args) {
      Values results = take_views(b, args);
      for (Value& result : results) result = copy(b, result, contiguous_strides(result.sizes()));
      return results;
    });
  }
}

void Registry::library(std::string_view overloads, const std::function<TensorType(const Args&)>& shape,
                       const Derivative& derivative) {
  add(overloads, {.shape = [shape](const Args& args) { return std::vector{shape(args)}; }, .derivative = derivative});
}

void leave_to_pytorch(const std::string& target) { left_to_pytorch().insert(target); }

bool is_left_to_pytorch(std::string_view target) { return left_to_pytorch().contains(target); }

const OpInfo* find_known(std::string_view target) {
  if (is_left_to_pytorch(target)) return nullptr;
  auto found = registry().records.find(target);
  return found == registry().records.end() ? find_precision_op(target) : &found->second;
}

const OpInfo& aten(std::string_view name) {
  const OpInfo* info = find_known(cat("aten::", name));
  FULMEN_CHECK(info != nullptr, name, " is not a known op");
  return *info;
}

std::vector<std::string> known_targets() {
  std::vector<std::string> targets;
  for (const auto& [target, info] : registry().records) targets.push_back(target);
  return targets;
}

int dimension(const Arg& dim, int rank) {
  int64_t index = dim.integer();
  require(-rank <= index && index < rank);
  return static_cast<int>(index < 0 ? index + rank : index);
}

Dims dimensions(const Arg& dims, int rank) {
  if (dims.is_number()) return {dimension(dims, rank)};
  if (dims.is_none() || dims.as<Arg::List>().empty()) return all_dims(rank);
  Dims sorted;
  for (const Arg& dim : dims.as<Arg::List>()) sorted.push_back(dimension(dim, rank));
  std::sort(sorted.begin(), sorted.end());
  require(std::adjacent_find(sorted.begin(), sorted.end()) == sorted.end());
  return sorted;
}

double largest_finite(DType dtype) {
  if (is_half(dtype)) return dtype == DType::kF16 ? 0x1.ffcp15 : 0x1.fep127;
  return dtype == DType::kF32 ? std::numeric_limits<float>::max() : std::numeric_limits<double>::max();
}

bool fits(const Arg& number, DType dtype) {
  if (!number.is_number()) return false;
  if (dtype == DType::kBool || dtype == DType::kF64 || (dtype == DType::kI64 && !number.is_float())) return true;
  double bound = is_floating(dtype) ? largest_finite(dtype) : std::ldexp(1.0, 8 * item_size(dtype) - 1);
  if (dtype == DType::kU8 && number.is<Expr>()) return number.as<Expr>() >= 0 && number.as<Expr>() <= 255;
  if (dtype == DType::kU8 ? is_positive(number) && is_within(number, 255) : is_within(number, bound)) return true;
  double value = number.number();
  if (is_floating(dtype)) return !std::isfinite(value) || std::abs(value) == bound;
  return dtype == DType::kU8 ? value == 0 || value == 255 : value == -bound;
}

Shape strides_like(const TensorType& x, const Args& args) {
  const Arg& format = args.keyword("memory_format");
  if (format.is_none() || format.as<Foreign>().text == "torch.preserve_format") return preserved_strides(x);
  const std::string& name = format.as<Foreign>().text;
  if (name == "torch.contiguous_format") return contiguous_strides(x.sizes);
  require(x.rank() == (name == "torch.channels_last" ? 4 : 5));
  return channels_last_strides(x.sizes);
}

Shape channels_last_strides(const Shape& sizes) {
  // Unlike in contiguous strides, a size of 0 counts.
  Shape strides(sizes.size());
  Dims order = channels_last_order(static_cast<int>(sizes.size()));
  Expr step = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) strides[*dim] = std::exchange(step, step * sizes[*dim]);
  return strides;
}

Shape suggested_strides(const TensorType& x, const Shape& sizes) {
  return looks_channels_last(x) ? channels_last_strides(sizes) : contiguous_strides(sizes);
}

}  // namespace fulmen::ops
