#include "kernels/matmul/group.h"

#include <algorithm>

#include "kernels/epilogue.h"

namespace fulmen::kernels {
namespace {

// Every block keeps the prologue's result in shared memory.
constexpr int64_t kMostPrologueBytes = 1 << 15;

bool are_siblings(const Operands& first, const Operands& other) {
  return first.a.view->root == other.a.view->root && first.a.view->offset == other.a.view->offset &&
         first.a.sizes == other.a.sizes && first.a.strides == other.a.strides &&
         is_k_major(first.b) == is_k_major(other.b) && first.packing == other.packing;
}

}  // namespace

std::string MatmulKernel::name(std::string_view kind) const {
  return cat("fulmen_", prologue ? "prologue_" : "", kind, packing ? "_packed" : "",
             matmuls.size() > 1 ? "_matmuls" : "_matmul", epilogue ? "_epilogue" : "");
}

void MatmulGroup::add_siblings(size_t most, const std::function<bool(const Operands&)>& accepts) {
  for (size_t later = start() + 1; later < reach() && matmuls_.size() < most; ++later) {
    const Launch& launch = site_.launches[later];
    if (launch.op == nullptr || !is_matmul(*launch.op) || !launch.reads(root(matmuls_[0].a))) continue;
    std::variant<Refusal, Operands> found = find_operands(site_.graph, *launch.op, later);
    const auto* other = std::get_if<Operands>(&found);
    if (other != nullptr && are_siblings(matmuls_[0], *other) && accepts(*other) && is_ready(site_, later))
      matmuls_.push_back(*other);
  }
}

void MatmulGroup::add_epilogue() {
  epilogue_ = find_epilogue(site_, members(), [](const Launch&) { return true; });
}

bool MatmulGroup::can_be_prologue(const Launch& launch) const {
  const Matrix& a = matmuls_[0].a;
  const Expr& elements = a.sizes[1];
  bool computes_one_row = a.sizes[0] == 1 && a.view->offset == 0 && root(a).numel() == elements &&
                          is_dense(root(a).type()) && launch.program.kept * launch.program.reduced == elements;
  bool reduces_columns = launch.program.reduced != 1 && !launch.program.rows_are_contiguous;
  if (!computes_one_row || !launch.can_be_hook() || reduces_columns || launch.destinations.contains(root(a)) ||
      elements.value() * item_size(root(a).dtype()) > kMostPrologueBytes) {
    return false;
  }
  // One block stores its results, so the others can read nothing of them but their own copy of a.
  auto is_result = [&](const Matrix& matrix) {
    return matrix.view != nullptr && std::ranges::count(launch.results, root(matrix)) != 0;
  };
  auto reads_result = [&](const Operands& matmul) {
    return is_result(matmul.b) || is_result(matmul.bias) || is_result(matmul.scales) || is_result(matmul.factor);
  };
  return !(epilogue_ && epilogue()->needs(launch)) && std::ranges::none_of(matmuls_, reads_result);
}

void MatmulGroup::add_prologue() {
  for (size_t earlier = start(); earlier-- > start() - std::min(start(), kReach);) {
    const Launch& launch = site_.launches[earlier];
    if (std::ranges::count(launch.results, root(matmuls_[0].a)) == 0) continue;
    auto between = std::span(site_.launches).subspan(earlier + 1, start() - earlier - 1);
    bool can_wait = std::ranges::none_of(between, [&](const Launch& other) { return other.needs(launch); });
    if (can_wait && can_be_prologue(launch)) prologue_ = earlier;
    return;
  }
}

std::vector<size_t> MatmulGroup::members() const {
  std::vector<size_t> positions;
  if (prologue_) positions.push_back(*prologue_);
  for (const Operands& matmul : matmuls_) positions.push_back(matmul.position);
  if (epilogue_) positions.push_back(*epilogue_);
  return positions;
}

std::vector<size_t> MatmulGroup::absorbed() const {
  std::vector<size_t> positions = members();
  std::erase(positions, start());
  return positions;
}

// What is handed over inside the kernel and read nowhere else.
ValueSet MatmulGroup::hidden() const {
  ValueSet values;
  const Value& input = root(matmuls_[0].a);
  if (prologue_ && site_.readers.at(input) == matmuls_.size()) values.insert(input);
  for (const Operands& matmul : matmuls_) {
    if (epilogue_ && site_.readers.at(root(matmul.result)) == 1) values.insert(root(matmul.result));
  }
  return values;
}

Launch MatmulGroup::join_into(MatmulKernel& kernel) const {
  ValueMap<std::string> handed;
  std::vector<const Launch*> launches;
  for (size_t member : members()) launches.push_back(&site_.launches[member]);
  Launch joined = join_launches(launches, hidden());
  joined.program.kept = product(matmuls_[0].result.sizes);
  auto window = [&](const Matrix& matrix) {
    Window found = window_of(joined, site_.graph, matrix.view != nullptr ? matrix.view->value : Value());
    found.sizes = matrix.sizes;
    found.strides = matrix.strides;
    return found;
  };
  kernel.a = window(matmuls_[0].a);
  kernel.packing = matmuls_[0].packing;
  for (const Operands& matmul : matmuls_) {
    handed[root(matmul.result)] = cat("result", kernel.matmuls.size());
    kernel.matmuls.push_back(
        {window(matmul.b), window(matmul.bias), window(matmul.result), window(matmul.scales), window(matmul.factor)});
  }
  if (prologue_)
    kernel.prologue = hook_of(joined, site_.launches[*prologue_], Hook::kBlock, {{root(matmuls_[0].a), "input"}});
  if (epilogue_) kernel.epilogue = hook_of(joined, *epilogue(), Hook::kThread, handed);
  return joined;
}

}  // namespace fulmen::kernels
