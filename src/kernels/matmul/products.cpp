#include "kernels/matmul/products.h"

#include <algorithm>
#include <map>
#include <optional>

#include "base/text.h"
#include "ops/precision/unpack.h"

namespace fulmen::fusion {
namespace {

constexpr size_t kMaxSiblings = 4;
constexpr size_t kMaxCombined = 2;
constexpr size_t kLeastAlikeOnCpu = 8;

// Every block repeats a prologue, and keeps its result in shared memory.
constexpr int64_t kMaxPrologueBytes = 1 << 15;
constexpr int64_t kMaxPrologueRows = 1;

// An epilogue takes one element at a time, and nothing else runs meanwhile.
constexpr int64_t kMaxEpilogueRows = 128;

bool are_siblings(const Product& a, const Product& b) {
  return a.input.view->root == b.input.view->root && a.input.view->offset == b.input.view->offset &&
         a.input.sizes == b.input.sizes && a.input.strides == b.input.strides &&
         a.has_contiguous_depth() == b.has_contiguous_depth() && a.packing == b.packing &&
         a.uses_warpgroups == b.uses_warpgroups;
}

class ProductFuser {
 public:
  ProductFuser(Launches& launches, const Graph& graph, const Values& outputs, int architecture = 0)
      : launches_(launches),
        graph_(graph),
        architecture_(architecture),
        readers_(count_readers(launches, graph, outputs)) {}

  void fuse_at(size_t position) {
    std::optional<Product> first = product_at(position);
    if (!first) return;
    products_ = {*first};
    size_t most = result(*first).device().is_cuda() ? kMaxSiblings : 1;
    for (size_t later = position + 1; later < reach() && products_.size() < most; ++later) {
      std::optional<Product> other = product_at(later);
      if (other && are_siblings(*first, *other) && is_ready(later, false)) products_.push_back(*other);
    }
    epilogue_ = find_epilogue();
    prologue_ = first->uses_warpgroups ? std::nullopt : find_prologue();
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
    return op != nullptr ? as_product(graph_, *op, position, architecture_) : std::nullopt;
  }

  // Whether a later launch could run with the first product.
  bool is_ready(size_t position, bool may_read_products) const {
    for (size_t between = start(); between < position; ++between) {
      if (may_read_products && std::ranges::count(products_, between, &Product::position) != 0) continue;
      if (launches_[position].needs(launches_[between])) return false;
    }
    return true;
  }

  std::optional<size_t> find_epilogue() const {
    const Expr& rows = products_[0].input.sizes[0];
    bool is_small = rows.is_constant() && rows.value() <= kMaxEpilogueRows;
    if (products_[0].uses_warpgroups && (products_.size() > 1 || !is_small)) return std::nullopt;
    for (size_t later = start() + 1; later < reach() && products_.size() <= kMaxCombined; ++later) {
      const Launch& launch = launches_[later];
      auto is_followed = [&](const Product& product) { return follows(launch, result(product)); };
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
           std::ranges::any_of(products_, [&](const Product& p) {
             return is_result(p.weight) || is_result(p.bias) || is_result(p.scales) || is_result(p.factor);
           });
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

  Launch join() {
    std::vector<const Launch*> launches;
    for (size_t member : members()) launches.push_back(&launches_[member]);
    Launch joined = join_launches(products_[0].uses_warpgroups ? Program::kWarpgroupProducts : Program::kProducts,
                                  launches, hidden());
    Program& program = joined.program;
    program.packing = products_[0].packing;
    program.windows = {window_of(joined, graph_, products_[0].input)};
    for (const Product& product : products_) add_product_windows(joined, graph_, product, result(product));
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
  int architecture_;
  ValueMap<size_t> readers_;

  // The members of the kernel being made.
  std::vector<Product> products_;
  std::optional<size_t> prologue_, epilogue_;
};

}  // namespace

void add_product_windows(Launch& compound, const Graph& graph, const Product& product, const Value& result) {
  const Expr& columns = product.weight.sizes[0];
  Matrix matrix{&graph[graph.find(result)], {product.input.sizes[0], columns}, {columns, 1}};
  for (const Matrix& each : {product.weight, product.bias, matrix, product.scales, product.factor})
    compound.program.windows.push_back(window_of(compound, graph, each));
}

bool follows(const Launch& launch, const Value& tensor) {
  const Program& program = launch.program;
  if (!launch.reads(tensor) || program.reduced != 1 || program.kept != tensor.numel()) return false;
  auto buffer = std::ranges::find(launch.arguments, tensor) - launch.arguments.begin();
  return std::ranges::all_of(program.instructions, [&](const Instruction& load) {
    return load.kind != Instruction::kLoad || load.buffer != buffer || load.index == axis(kKeptAxis, program.kept);
  });
}

ValueMap<size_t> count_readers(const Launches& launches, const Graph& graph, const Values& outputs) {
  ValueMap<size_t> readers;
  for (const Launch& launch : launches) {
    for (const Value& argument : launch.arguments) ++readers[argument];
  }
  for (const Value& output : outputs) ++readers[graph[graph[graph.find(output)].root].value];
  return readers;
}

void fuse_products(Launches& launches, const Graph& graph, const Values& outputs,
                   const std::function<bool(Device)>& enabled, int architecture) {
  ProductFuser fuser(launches, graph, outputs, architecture);
  for (size_t position = 0; position < launches.size(); ++position) {
    const Launch& launch = launches[position];
    if (launch.op == nullptr || launch.results.size() != 1) continue;
    if (Device device = launch.results[0].device(); device.is_cuda() && enabled(device)) fuser.fuse_at(position);
  }
  drop_joined(launches);
}

void fuse_tiny_cpu_products(Launches& launches, const Graph& graph, const Values& outputs,
                            const std::function<bool(Device)>& enabled) {
  std::map<std::string, std::vector<size_t>> alike;
  for (size_t position = 0; position < launches.size(); ++position) {
    const OpRef& op = launches[position].op;
    if (op == nullptr || op->results.size() != 1 || op->result().device().is_cuda()) continue;
    std::optional<Product> product = as_product(graph, *op, position);
    if (product && !product->packing && enabled(op->result().device()))
      alike[cat(product->input.sizes[0], " ", join(product->weight.sizes))].push_back(position);
  }
  std::erase_if(alike, [](const auto& entry) { return entry.second.size() < kLeastAlikeOnCpu; });
  if (alike.empty()) return;
  ProductFuser fuser(launches, graph, outputs);
  for (const auto& [sizes, positions] : alike) {
    for (size_t position : positions) fuser.fuse_at(position);
  }
}

void fuse_packed_cpu_products(Launches& launches, const Graph& graph, const Values& outputs) {
  auto is_wanted = [](const Launch& launch) {
    return launch.op != nullptr && launch.op->is(ops::kPackedLinear) && !launch.results[0].device().is_cuda();
  };
  if (std::ranges::none_of(launches, is_wanted)) return;
  ProductFuser fuser(launches, graph, outputs);
  for (size_t position = 0; position < launches.size(); ++position) {
    if (is_wanted(launches[position])) fuser.fuse_at(position);
  }
}

}  // namespace fulmen::fusion
