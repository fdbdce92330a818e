#pragma once

#include <limits>
#include <map>

#include "ops/backward.h"
#include "ops/known.h"
#include "ops/tensor.h"

namespace fulmen::ops {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

using Derivative = std::function<void(Backward&)>;
using Rule = std::function<Value(Builder&, const Args&)>;
using MultiRule = std::function<Values(Builder&, const Args&)>;

// Collects the known ops. `overloads` lists ATen names that share a rule: "add.Tensor add.Scalar".
// Rules see tensors of basic dtypes only, and must give eager's dtypes and strides or decline.
class Registry {
 public:
  // Results share memory with nothing, even if the rule gives back an argument or a view.
  void computed(std::string_view overloads, const Rule& rule, const Derivative& derivative = {});
  void computed_many(std::string_view overloads, const MultiRule& rule, const Derivative& derivative = {});

  // The same, where the results after the first are statistics that have no gradient.
  void computed_with_extras(std::string_view overload, const MultiRule& rule, const Derivative& derivative);

  // The same, for the arithmetic that has `keeps_host_scalar`.
  void arithmetic(std::string_view overloads, const Rule& rule);

  // Results are views of the first argument.
  void view(std::string_view overloads, const Rule& rule);
  void view_many(std::string_view overloads, const MultiRule& rule);

  // `view_copy` and its kind: the overloads of a view that is already defined, giving contiguous copies.
  void copies_of_view(std::string_view overloads);

  // Run by PyTorch.
  void library(std::string_view overloads, const std::function<TensorType(const Args&)>& shape,
               const Derivative& derivative = {});

  std::map<std::string, OpInfo, std::less<>> records;

 private:
  void add(std::string_view overloads, OpInfo info);
};

void define_unary(Registry& registry);
void define_binary(Registry& registry);
void define_special(Registry& registry);
void define_activations(Registry& registry);
void define_views(Registry& registry);
void define_factories(Registry& registry);
void define_copies(Registry& registry);
void define_indexing(Registry& registry);
void define_scatters(Registry& registry);
void define_reductions(Registry& registry);
void define_normalizations(Registry& registry);
void define_losses(Registry& registry);
void define_matmuls(Registry& registry);
void define_activation_gradients(Registry& registry);
void define_classification_losses(Registry& registry);
void define_partial_updates(Registry& registry);
void define_image_ops(Registry& registry);
void define_compounds(Registry& registry);

inline void require_floating(const Arg& x) { require(is_floating(x.tensor().dtype())); }

// A dimension counted from either end. A tensor with no dimensions declines.
int dimension(const Arg& dim, int rank);

// Distinct dimensions, ascending. None and the empty list mean all of them.
Dims dimensions(const Arg& dims, int rank);

double largest_finite(DType dtype);

// Whether PyTorch converts the number to `dtype` without complaint.
bool fits(const Arg& number, DType dtype);

// Strides for a result like `x` under the `memory_format` keyword, which defaults to preserving them.
Shape strides_like(const TensorType& x, const Args& args);

Shape channels_last_strides(const Shape& sizes);

// Channels-last strides if `x` looks channels-last, and contiguous ones otherwise.
Shape suggested_strides(const TensorType& x, const Shape& sizes);

// For the ops whose layout differs between devices otherwise.
inline void require_channels_first(const Value& x) {
  require(suggested_strides(x.type(), x.sizes()) == contiguous_strides(x.sizes()));
}

}  // namespace fulmen::ops
