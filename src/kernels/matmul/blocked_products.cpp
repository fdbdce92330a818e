#include "kernels/matmul/blocked_products.h"

#include <algorithm>

#include "loops/guess.h"
#include "kernels/matmul/small_products.h"

namespace fulmen::fusion {
namespace {

// Multiplications. Less saves too little to be worth compiling for.
constexpr double kLeastWork = 1 << 19;

// With fewer, most lanes of the vectors would idle.
constexpr int64_t kLeastColumns = 16;

bool is_worthwhile(const Product& product, int threads) {
  int64_t rows = guess(product.input.sizes[0]);
  int64_t columns = guess(product.weight.sizes[0]);
  double work = static_cast<double>(rows) * static_cast<double>(guess(fulmen::product(product.weight.sizes)));
  return work >= kLeastWork && columns >= kLeastColumns && blocked_tasks(rows, columns).value() >= threads;
}

Launch blocked_launch(const Launch& launch, const Graph& graph, Product product) {
  Launch kernel = join_launches(Program::kBlockedProduct, {&launch});
  std::ranges::reverse(product.weight.sizes);
  std::ranges::reverse(product.weight.strides);
  const Expr& columns = product.weight.sizes[1];
  Matrix result{&graph[graph.find(launch.results[0])], {product.input.sizes[0], columns}, {columns, 1}};
  for (const Matrix& matrix : {product.input, product.weight, product.bias, result})
    kernel.program.windows.push_back(window_of(kernel, graph, matrix));
  kernel.program.kept = launch.results[0].numel();
  return kernel;
}

}  // namespace

void fuse_blocked_products(Launches& launches, const Graph& graph, const std::function<bool(Device)>& enabled,
                           int threads) {
  for (size_t position = 0; position < launches.size(); ++position) {
    Launch& launch = launches[position];
    if (launch.op == nullptr || launch.results.size() != 1) continue;
    const Value& result = launch.results[0];
    if (result.device().is_cuda() || result.dtype() != DType::kF32) continue;
    std::optional<Product> product = as_dense_product(graph, *launch.op, position);
    if (product && is_worthwhile(*product, threads) && enabled(result.device()))
      launch = blocked_launch(launch, graph, *product);
  }
}

}  // namespace fulmen::fusion
