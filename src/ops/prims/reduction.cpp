#include <algorithm>

#include "ops/backward.h"
#include "ops/tensor.h"

namespace fulmen::prims {
namespace {

using ops::Term;

std::vector<TensorType> reduced_type(const Args& args) {
  const Value& x = args[0].tensor();
  Dims dims = args[1].dims();
  require(!is_half(x.dtype()));
  Shape sizes;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (std::ranges::count(dims, dim) == 0) sizes.push_back(x.size(dim));
  }
  return {contiguous_type(x.dtype(), x.device(), sizes)};
}

OpInfo reduction(const char* name, const char* combine, void (*derivative)(Backward&)) {
  return {.module = "prims",
          .name = name,
          .family = Family::kReduction,
          .shape = reduced_type,
          .derivative = derivative,
          .scalar = combine};
}

Term with_dims(Backward& d, const Value& reduced) {
  return {d.builder, ops::unsqueeze(d.builder, reduced, d[1].dims())};
}

void sum_derivative(Backward& d) {
  d.give(d[0], [&] { return ops::broadcast(d.builder, with_dims(d, d.grad()), d[0].tensor().sizes()); });
}

void extremum_derivative(Backward& d) {
  d.give(d[0], [&] {
    Term ties = with_dims(d, d.result()).eq(d[0]).to(d.grad().dtype());
    return with_dims(d, d.grad()) / ties.sum(d[1].dims()) * ties;
  });
}

}  // namespace

const OpInfo kSum = reduction("sum", "{0} + {1}", sum_derivative);
const OpInfo kProd = reduction("prod", "{0} * {1}", by_pytorch_formula);
const OpInfo kAmax = reduction("amax", "fm_maximum({0}, {1})", extremum_derivative);
const OpInfo kAmin = reduction("amin", "fm_minimum({0}, {1})", extremum_derivative);

}  // namespace fulmen::prims
