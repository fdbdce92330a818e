#include "fusion/products.h"

#include <algorithm>
#include <optional>

#include "ops/tensor.h"

namespace fulmen::fusion {
namespace {

// With more rows cuBLAS is faster. The larger limit is for the products that run on tensor cores.
constexpr int64_t kMaxRows = 4;
constexpr int64_t kMaxTensorCoreRows = 16;

// Each block takes the whole depth of a few columns. That suits neither a deep product of few columns, nor a shallow
// one of many.
constexpr int64_t kFewColumns = 1024;
constexpr int64_t kMaxDepthOfFew = 1 << 14;
constexpr int64_t kManyColumns = 1 << 14;
constexpr int64_t kMinDepthOfMany = 512;

// A weight that is contiguous along its columns is read in narrow strips, at two thirds of the memory's speed.
constexpr int64_t kMaxBytesInStrips = 32 << 20;

constexpr int64_t kVectorBytes = 16;
constexpr size_t kMaxSiblings = 4;
constexpr size_t kMaxCombined = 2;

// Every block repeats a prologue, and keeps its result in shared memory.
constexpr int64_t kMaxPrologueBytes = 1 << 15;
constexpr int64_t kMaxPrologueRows = 1;

// A tensor seen as a matrix.
struct Matrix {
  const Node* view = nullptr;
  Shape sizes, strides;
};

struct Product {
  size_t position;
  Matrix input, weight, bias;

  bool has_contiguous_depth() const { return weight.strides[1] == 1; }
};

std::optional<Matrix> as_rows(const Node& x) {
  Shape sizes = {product(Shape(x.sizes.begin(), x.sizes.end() - 1)), x.sizes.back()};
  std::optional<Shape> strides = view_strides(x.value.type(), sizes);
  if (!strides) return std::nullopt;
  return Matrix{&x, sizes, {sizes[0] == 1 ? 0 : (*strides)[0], (*strides)[1]}};
}

Matrix broadcast_to(const Node& x, const Shape& sizes) {
  Matrix matrix{&x, sizes, {0, 0}};
  for (int back = 1; back <= x.value.rank(); ++back) {
    if (x.value.size(-back) != 1) matrix.strides[2 - back] = x.value.strides()[x.value.rank() - back];
  }
  return matrix;
}

bool has_fast_kernel(const Product& product) {
  DType dtype = product.input.view->value.dtype();
  const Expr& rows = product.input.sizes[0];
  auto is_fixed = [](const Expr& size) { return size.is_constant() && size.value() > 0 && size.value() < (1 << 30); };
  if (!is_half(dtype) && dtype != DType::kF32) return false;
  if (!is_fixed(rows) || !std::ranges::all_of(product.weight.sizes, is_fixed) || product.input.strides[1] != 1)
    return false;
  int64_t columns = product.weight.sizes[0].value();
  int64_t depth = product.weight.sizes[1].value();
  if ((columns < kFewColumns && depth > kMaxDepthOfFew) || (columns > kManyColumns && depth < kMinDepthOfMany))
    return false;
  if (!product.has_contiguous_depth() && columns * depth > kMaxBytesInStrips / item_size(dtype)) return false;
  int fast = product.has_contiguous_depth() ? 1 : 0;
  if (product.weight.strides[fast] != 1 || product.weight.sizes[fast].value() * item_size(dtype) % kVectorBytes != 0)
    return false;
  return rows.value() <= (product.has_contiguous_depth() && is_half(dtype) ? kMaxTensorCoreRows : kMaxRows);
}

std::optional<Product> as_product(const Graph& graph, const Op& op, size_t position) {
  const std::string& target = op.info->target;
  bool is_linear = target == "aten::linear";
  bool is_addmm = target == "aten::addmm";
  // Only the known ops have had their arguments checked.
  if (!op.info->shape || !(is_linear || is_addmm || target == "aten::mm")) return std::nullopt;
  auto node = [&](size_t argument) -> const Node& { return graph[graph.find(op.args[argument].tensor())]; };
  std::optional<Matrix> input = as_rows(node(is_addmm ? 1 : 0));
  if (!input || !is_contiguous(op.result().type())) return std::nullopt;
  const Node& weight = node(is_addmm ? 2 : 1);
  Product product{position, *input, {&weight, weight.sizes, weight.value.strides()}};
  if (!is_linear) {
    std::ranges::reverse(product.weight.sizes);
    std::ranges::reverse(product.weight.strides);
  }
  if (is_addmm || op.args[2].is_tensor()) {
    product.bias = broadcast_to(node(is_addmm ? 0 : 2), {input->sizes[0], product.weight.sizes[0]});
  }
  return has_fast_kernel(product) ? std::optional(product) : std::nullopt;
}

bool are_siblings(const Product& a, const Product& b) {
  return a.input.view->root == b.input.view->root && a.input.view->offset == b.input.view->offset &&
         a.input.sizes == b.input.sizes && a.input.strides == b.input.strides &&
         a.has_contiguous_depth() == b.has_contiguous_depth();
}

class ProductFuser {
 public:
  ProductFuser(Launches& launches, const Graph& graph, const Values& outputs) : launches_(launches), graph_(graph) {
    for (const Launch& launch : launches) {
      for (const Value& argument : launch.arguments) ++readers_[argument];
    }
    for (const Value& output : outputs) ++readers_[graph[graph[graph.find(output)].root].value];
  }

  void fuse_at(size_t position) {
    std::optional<Product> first = product_at(position);
    if (!first) return;
    products_ = {*first};
    for (size_t later = position + 1; later < reach() && products_.size() < kMaxSiblings; ++later) {
      std::optional<Product> other = product_at(later);
      if (other && are_siblings(*first, *other) && is_ready(later, false)) products_.push_back(*other);
    }
    epilogue_ = find_epilogue();
    prologue_ = find_prologue();
    Launch joined = join();
    for (size_t member : members()) launches_[member] = {};
    launches_[position] = std::move(joined);
  }

 private:
  size_t start() const { return products_[0].position; }
  size_t reach() const { return std::min(launches_.size(), start() + kReach); }
  const Value& root(const Matrix& matrix) const { return graph_[matrix.view->root].value; }
  const Value& result(const Product& product) const { return launches_[product.position].results[0]; }

  std::optional<Product> product_at(size_t position) const {
    const OpRef& op = launches_[position].op;
    return op != nullptr ? as_product(graph_, *op, position) : std::nullopt;
  }

  // Whether a later launch could run with the first product.
  bool is_ready(size_t position, bool may_read_products) const {
    for (size_t between = start(); between < position; ++between) {
      if (may_read_products && std::ranges::count(products_, between, &Product::position) != 0) continue;
      if (launches_[position].needs(launches_[between])) return false;
    }
    return true;
  }

  // Whether each element of a pointwise kernel reads the same element of the product, and no other.
  bool follows(const Launch& launch, const Product& product) const {
    const Program& program = launch.program;
    if (!launch.reads(result(product)) || program.reduced != 1 || program.kept != result(product).numel()) return false;
    auto buffer = std::ranges::find(launch.arguments, result(product)) - launch.arguments.begin();
    return std::ranges::all_of(program.instructions, [&](const Instruction& load) {
      return load.kind != Instruction::kLoad || load.buffer != buffer || load.index == axis(kKeptAxis, program.kept);
    });
  }

  std::optional<size_t> find_epilogue() const {
    for (size_t later = start() + 1; later < reach() && products_.size() <= kMaxCombined; ++later) {
      const Launch& launch = launches_[later];
      auto is_followed = [&](const Product& product) { return follows(launch, product); };
      if (launch.can_be_part() && std::ranges::all_of(products_, is_followed) && is_ready(later, true)) return later;
    }
    return std::nullopt;
  }

  bool is_cheap_prologue(const Launch& launch) const {
    const Matrix& input = products_[0].input;
    const Program& program = launch.program;
    Expr elements = product(input.sizes);
    return launch.can_be_part() && !launch.destinations.contains(root(input)) && input.view->offset == 0 &&
           input.sizes[0].value() <= kMaxPrologueRows && root(input).numel() == elements &&
           is_dense(root(input).type()) && (input.sizes[0] == 1 || input.strides[0] == input.sizes[1]) &&
           program.kept * program.reduced == elements &&
           elements.value() * item_size(root(input).dtype()) <= kMaxPrologueBytes;
  }

  // One block stores a prologue's results, so the others can read nothing of them but their own copy of the input.
  bool reads_stored_result(const Launch& prologue) const {
    auto is_result = [&](const Matrix& matrix) {
      return matrix.view != nullptr && std::ranges::count(prologue.results, root(matrix)) != 0;
    };
    return (epilogue_ && launches_[*epilogue_].needs(prologue)) ||
           std::ranges::any_of(products_, [&](const Product& p) { return is_result(p.weight) || is_result(p.bias); });
  }

  std::optional<size_t> find_prologue() const {
    for (size_t earlier = start(); earlier-- > start() - std::min(start(), kReach);) {
      const Launch& launch = launches_[earlier];
      if (std::ranges::count(launch.results, root(products_[0].input)) == 0) continue;
      for (size_t between = earlier + 1; between < start(); ++between) {
        if (launches_[between].needs(launch)) return std::nullopt;
      }
      if (is_cheap_prologue(launch) && !reads_stored_result(launch)) return earlier;
    }
    return std::nullopt;
  }

  std::vector<size_t> members() const {
    std::vector<size_t> positions;
    if (prologue_) positions.push_back(*prologue_);
    for (const Product& product : products_) positions.push_back(product.position);
    if (epilogue_) positions.push_back(*epilogue_);
    return positions;
  }

  // What is handed over inside the kernel and read nowhere else.
  ValueSet hidden() {
    ValueSet values;
    const Value& input = root(products_[0].input);
    if (prologue_ && readers_[input] == products_.size()) values.insert(input);
    for (const Product& product : products_) {
      if (epilogue_ && readers_[result(product)] == 1) values.insert(result(product));
    }
    return values;
  }

  Window window(const Launch& joined, const Matrix& matrix) const {
    if (matrix.view == nullptr) return {};
    Window found = window_of(joined, *matrix.view, graph_[matrix.view->root]);
    found.sizes = matrix.sizes;
    found.strides = matrix.strides;
    return found;
  }

  Launch join() {
    std::vector<const Launch*> launches;
    for (size_t member : members()) launches.push_back(&launches_[member]);
    Launch joined = join_launches(Program::kProducts, launches, hidden());
    Program& program = joined.program;
    program.windows = {window(joined, products_[0].input)};
    for (const Product& product : products_) {
      const Expr& columns = product.weight.sizes[0];
      Matrix matrix{&graph_[graph_.find(result(product))], {product.input.sizes[0], columns}, {columns, 1}};
      program.windows.insert(program.windows.end(),
                             {window(joined, product.weight), window(joined, product.bias), window(joined, matrix)});
    }
    if (prologue_) {
      const Launch& launch = launches_[*prologue_];
      Part& part = program.parts.emplace_back(part_of(joined, launch, Part::kPrologue));
      auto position = std::ranges::find(launch.results, root(products_[0].input)) - launch.results.begin();
      part.windows[launch.arguments.size() + position] = kInputWindow;
    }
    if (epilogue_) {
      const Launch& launch = launches_[*epilogue_];
      Part& part = program.parts.emplace_back(part_of(joined, launch, Part::kEpilogue));
      for (int product = 0; product < std::ssize(products_); ++product) {
        auto position = std::ranges::find(launch.arguments, result(products_[product])) - launch.arguments.begin();
        part.windows[position] = result_window(product);
      }
    }
    return joined;
  }

  Launches& launches_;
  const Graph& graph_;
  ValueMap<size_t> readers_;

  // The members of the kernel being made.
  std::vector<Product> products_;
  std::optional<size_t> prologue_, epilogue_;
};

bool is_outer_product(const Op& op) {
  if (!op.info->shape || (op.info->target != "aten::mm" && op.info->target != "aten::bmm")) return false;
  return op.args[0].tensor().size(-1) == 1 && is_basic(op.result().dtype()) && op.result().device().is_cuda();
}

}  // namespace

Trace open_outer_products(const Trace& trace, const std::function<bool(Device)>& enabled) {
  Trace result = trace.without_ops();
  Builder b(result);
  for (const OpRef& op : trace.ops) {
    if (!is_outer_product(*op) || !enabled(op->result().device())) {
      b.append(op);
      continue;
    }
    b.at(*op);
    auto factor = [&](size_t side) { return ops::broadcast(b, op->args[side].tensor(), op->result().sizes()); };
    // A sum starts from zero, which turns -0 into 0.
    Op sum = b.draft(prims::kAdd, {b.emit_one(prims::kMul, {factor(0), factor(1)}), 0.0});
    sum.results = op->results;
    b.append(std::move(sum));
  }
  return result;
}

void fuse_products(Launches& launches, const Graph& graph, const Values& outputs,
                   const std::function<bool(Device)>& enabled) {
  ProductFuser fuser(launches, graph, outputs);
  for (size_t position = 0; position < launches.size(); ++position) {
    const Launch& launch = launches[position];
    if (launch.op == nullptr || launch.results.size() != 1) continue;
    if (Device device = launch.results[0].device(); device.is_cuda() && enabled(device)) fuser.fuse_at(position);
  }
  drop_joined(launches);
}

}  // namespace fulmen::fusion
