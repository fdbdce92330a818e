#include <algorithm>
#include <optional>

#include "kernels/cpu_writer.h"
#include "kernels/matmul/short_matmul.h"
#include "ops/precision/unpack.h"

namespace fulmen::kernels {
namespace {

constexpr size_t kMaxSiblings = 4;
constexpr size_t kMaxCombined = 2;
constexpr size_t kLeastAlikeOnCpu = 8;
constexpr int64_t kColumnsOfCpuTask = 8;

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
  ProductFuser(const Site& site, const Product& first)
      : site_(site), launches_(site.launches), graph_(site.graph), products_{first} {
    for (size_t later = start() + 1; later < reach() && products_.size() < kMaxSiblings; ++later) {
      std::optional<Product> other = product_at(later);
      if (other && are_siblings(first, *other) && is_ready(later, false)) products_.push_back(*other);
    }
    epilogue_ = find_epilogue();
    prologue_ = first.uses_warpgroups ? std::nullopt : find_prologue();
  }

  Candidate candidate() const {
    std::vector<size_t> others = members();
    std::erase(others, start());
    Candidate candidate = site_.absorbing(others);
    candidate.build = [*this] { return join(); };
    return candidate;
  }

 private:
  size_t start() const { return products_[0].position; }
  size_t reach() const { return std::min(launches_.size(), start() + kReach); }
  const Value& root(const Matrix& matrix) const { return graph_[matrix.view->root].value; }
  const Value& result(const Product& product) const { return launches_[product.position].results[0]; }

  std::optional<Product> product_at(size_t position) const {
    const OpRef& op = launches_[position].op;
    return op != nullptr ? as_product(graph_, *op, position, site_.target.gpu) : std::nullopt;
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
      auto is_followed = [&](const Product& product) { return launch.follows(result(product)); };
      if (launch.can_be_hook() && std::ranges::all_of(products_, is_followed) && is_ready(later, true)) return later;
    }
    return std::nullopt;
  }

  bool is_cheap_prologue(const Launch& launch) const {
    const Matrix& input = products_[0].input;
    const loops::Program& program = launch.program;
    Expr elements = product(input.sizes);
    return launch.can_be_hook() && !launch.destinations.contains(root(input)) && input.view->offset == 0 &&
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
  ValueSet hidden() const {
    ValueSet values;
    const Value& input = root(products_[0].input);
    if (prologue_ && site_.readers.at(input) == products_.size()) values.insert(input);
    for (const Product& product : products_) {
      if (epilogue_ && site_.readers.at(result(product)) == 1) values.insert(result(product));
    }
    return values;
  }

  Launch join() const {
    std::vector<const Launch*> launches;
    for (size_t member : members()) launches.push_back(&launches_[member]);
    Launch joined = join_launches(launches, hidden());
    std::shared_ptr<Products> kernel = std::make_shared<SmallProducts>();
    if (products_[0].uses_warpgroups) kernel = std::make_shared<WarpgroupProducts>();
    kernel->packing = products_[0].packing;
    kernel->input = window_of(joined, graph_, products_[0].input);
    ValueMap<std::string> results;
    for (const Product& product : products_) {
      results[result(product)] = cat("result", kernel->products.size());
      kernel->products.push_back(windows_of(joined, graph_, product, result(product)));
    }
    if (prologue_)
      kernel->prologue = hook_of(joined, launches_[*prologue_], Hook::kBlock, {{root(products_[0].input), "input"}});
    if (epilogue_) kernel->epilogue = hook_of(joined, launches_[*epilogue_], Hook::kThread, results);
    joined.instance = kernel;
    return joined;
  }

  const Site& site_;
  const Launches& launches_;
  const Graph& graph_;

  // The members of the kernel being made.
  std::vector<Product> products_;
  std::optional<size_t> prologue_, epilogue_;
};

struct FewRowsTemplate final : Template {
  FewRowsTemplate(std::string_view name, bool uses_warpgroups)
      : Template(name, kSmallStepKernel), uses_warpgroups(uses_warpgroups) {}

  bool handles(const Op& op) const override { return op.result().device().is_cuda() && is_product(op); }

  Answer propose(const Site& site) const override {
    if (!site.is_inference) return Refusal{"it is only for inference"};
    std::optional<Product> product = as_product(site.graph, site.op(), site.position, site.target.gpu);
    if (!product || product->uses_warpgroups != uses_warpgroups) return Refusal{"it does not suit these operands"};
    return Candidates{ProductFuser(site, *product).candidate()};
  }

  bool uses_warpgroups;
};

struct SmallCpuProduct final : CpuInstance {
  Window input;
  ProductWindows operands;
  Packing packing;

  void fields(Fields& f) override { f(input, operands, packing); }

  void write(CpuWriter& out) const override {
    const auto& [dense, bias, result, scales, factor] = operands;
    out.include("kernels/matmul/cpu_small.inc");
    out.source.name = packing ? "fulmen_packed_product" : "fulmen_product";
    out.source.tasks = divide_up(result.sizes[1], kColumnsOfCpuTask);
    out.source.work = product(result.sizes) * input.sizes[1];
    Shape bias_strides = bias.is_stored() ? bias.strides : Shape{0, 0};
    std::string weight =
        packing ? out.packed_matrix(packing, input.sizes[1].value(), dense, scales, factor)
                : cat("fm_dense<", input.sizes[1], ">{", out.pointer(dense), ", ", out.number(dense.strides[0]), "}");
    out.line("fm_multiply<", result.sizes[0], ", ", result.sizes[1], ", ", input.sizes[1], ">(", weight, ", ",
             out.pointer(input), ", {", out.pointer(bias), ", ", out.number(bias_strides[0]), ", ",
             out.number(bias_strides[1]), "}, ", out.pointer(result), ", begin * ", kColumnsOfCpuTask, ", end * ",
             kColumnsOfCpuTask, ");");
  }
};

// Whether its sizes come up often enough to be worth compiling for.
bool is_common(const Site& site, const Product& product) {
  size_t alike = 0;
  Expr elements = site.op().result().numel();
  for (const OpRef& op : site.trace.ops) {
    if (!op->is(Family::kLibrary) || op->results.size() != 1 || op->result().numel() != elements) continue;
    std::optional<Product> other = as_product(site.graph, *op, 0, site.target.gpu);
    if (other && !other->packing && other->weight.sizes == product.weight.sizes && ++alike == kLeastAlikeOnCpu)
      return true;
  }
  return false;
}

struct SmallCpuTemplate final : Template {
  SmallCpuTemplate() : Template("small_cpu_matmul", kKernel) {}

  bool handles(const Op& op) const override { return !op.result().device().is_cuda() && is_product(op); }

  Answer propose(const Site& site) const override {
    if (!site.is_inference) return Refusal{"it is only for inference"};
    std::optional<Product> product = as_product(site.graph, site.op(), site.position, site.target.gpu);
    if (!product) return Refusal{"it does not suit these operands"};
    if (!product->packing && !site.is_forced && !is_common(site, *product))
      return Refusal{"few matmuls have these sizes"};
    return Candidates{{.time = site.kernel_time(), .build = [&site, product] {
                         Launch launch = join_launches({&site.launch()});
                         auto kernel = std::make_shared<SmallCpuProduct>();
                         kernel->input = window_of(launch, site.graph, product->input);
                         kernel->operands = windows_of(launch, site.graph, *product, site.op().result());
                         kernel->packing = product->packing;
                         launch.instance = kernel;
                         return launch;
                       }}};
  }
};

}  // namespace

const Template& small_matmul_template() {
  static const FewRowsTemplate kTemplate("small_matmul", false);
  return kTemplate;
}

const Template& warpgroup_matmul_template() {
  static const FewRowsTemplate kTemplate("warpgroup_matmul", true);
  return kTemplate;
}

const Template& small_cpu_matmul_template() {
  static const SmallCpuTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels
