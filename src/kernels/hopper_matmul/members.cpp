#include "kernels/hopper_matmul/members.h"

#include <algorithm>
#include <cmath>

#include "kernels/epilogue.h"
#include "kernels/hopper_matmul/loads.h"

namespace fulmen::kernels {
namespace {

constexpr size_t kMostMembers = 4;

// Each takes 128 of the 4,096 bytes of a kernel's parameters.
constexpr size_t kMostOperands = 16;

double real(const Expr& size) { return static_cast<double>(guess(size)); }

size_t reach_from(const Site& site, size_t position) { return std::min(site.launches.size(), position + kReach); }

std::optional<Product> product_at(const Site& site, size_t position) {
  const OpRef& op = site.launches[position].op;
  if (op == nullptr || !is_product(*op) || op->result().device() != site.op().result().device()) return std::nullopt;
  std::variant<Refusal, Product> found = find_product(site, position);
  auto* product = std::get_if<Product>(&found);
  return product != nullptr ? std::optional(std::move(*product)) : std::nullopt;
}

bool is_same(const Product::Operand& x, const Product::Operand& y) {
  return x.view->root == y.view->root && x.view->offset == y.view->offset && x.sizes == y.sizes &&
         x.strides == y.strides && x.pitch == y.pitch;
}

// Whether one main loop can serve both.
bool are_alike(const Product& x, const Product& y) {
  return x.stacking == y.stacking && x.dtype() == y.dtype() && x.gives_floats() == y.gives_floats() && !x.windows &&
         is_k_major(x.terms[0].a) == is_k_major(y.terms[0].a) && is_k_major(x.terms[0].b) == is_k_major(y.terms[0].b);
}

bool can_share_tiles(const Product& x, const Product& y) {
  auto have_same_a = [](const Product::Term& p, const Product::Term& q) {
    return is_same(p.a, q.a) && (p.b.pitch == 0) == (q.b.pitch == 0);
  };
  return are_alike(x, y) && x.n() == y.n() && x.matrices == y.matrices && x.group_ends == y.group_ends &&
         std::ranges::equal(x.terms, y.terms, have_same_a);
}

// Matmuls in parts are short, and gain from sharing a launch even if they share nothing else.
bool are_siblings(const Product& x, const Product& y) {
  bool share_operand = is_same(x.terms[0].a, y.terms[0].a) || is_same(x.terms[0].b, y.terms[0].b);
  return are_alike(x, y) && (x.stacking == Stacking::kPartsOfK || (x.stacking == Stacking::kNone && share_operand));
}

// The product with the launch at `position` as its epilogue.
std::optional<Member> fit_member(const Site& site, const Product& product, size_t position) {
  const Launch& launch = site.launches[position];
  int64_t n = product.n().value();
  auto placed = [&](std::vector<Product> products, std::optional<Epilogue> epilogue) -> std::optional<Member> {
    if (!epilogue || (epilogue->sums_rows() && product.stacking != Stacking::kNone)) return std::nullopt;
    Member member{std::move(products), std::move(epilogue), position};
    return find_place(site, {member}) ? std::optional(std::move(member)) : std::nullopt;
  };
  for (size_t between = product.position + 1; between < position; ++between) {
    std::optional<Product> other = launch.needs(site.launches[between]) ? product_at(site, between) : std::nullopt;
    if (!other || !can_share_tiles(product, *other)) continue;
    if (auto pair = placed({product, *other}, fit_epilogue(launch, product.value(), n, other->value()))) return pair;
  }
  std::optional<Epilogue> epilogue = fit_epilogue(launch, product.value(), n);
  if (!epilogue || epilogue->partner != Epilogue::kOtherHalf) return placed({product}, std::move(epilogue));
  if (product.windows || (!is_k_major(product.terms[0].b) && n / 2 % kEpilogueLanes != 0)) return std::nullopt;
  return placed({product.columns(0, n / 2), product.columns(n / 2, n / 2)}, std::move(epilogue));
}

size_t count_operands(const Members& members) {
  size_t count = 0;
  for (const Member& member : members) count += member.products[0].terms.size() * (1 + member.products.size());
  return count;
}

int64_t mirror_of(const Members& members) {
  int64_t mirror = 0;
  for (const Member& member : members) mirror = std::max(mirror, member.epilogue ? member.epilogue->mirror : 0);
  return mirror;
}

// The elements of a that each of its rows adds to what is read.
double elements_of_row(const Product& product, const Product::Term& term) {
  int64_t k = guess(term.a.sizes[1]);
  if (!product.windows) return real(k);
  int64_t pixels = 1;
  for (const ImageWindows::Axis& axis : product.windows->axes) pixels *= std::min(axis.taps, axis.stride);
  return real(pixels * std::min(k, line_stride(term.a).value()));
}

HopperProblem::Member sizes_of(const Site& site, const Member& member, bool has_own_a) {
  const Product& first = member.products[0];
  double weights = real(std::ssize(member.products));
  double item = item_size(first.dtype());
  bool divides_k = first.stacking == Stacking::kPartsOfK || first.stacking == Stacking::kGroupsOfK;
  double parts = divides_k ? real(first.matrices) : 1;
  double taps = first.windows ? real(first.windows->taps()) : 1;
  HopperProblem::Member sizes{guess(first.m()), guess(first.n()) * std::ssize(member.products),
                              first.stacking == Stacking::kGroupsOfM ? 1 : guess(first.matrices)};
  for (const Product::Term& term : first.terms) {
    double k = real(term.a.sizes[1]);
    sizes.steps += std::ceil(k / parts / kPanelSide) * taps;
    sizes.bytes_of_row += has_own_a ? elements_of_row(first, term) / parts * item : 0;
    double matrices =
        term.b.pitch == 0 || first.windows ? taps : std::min(real(first.matrices), real(first.m() * sizes.matrices));
    sizes.bytes_of_weights += real(sizes.n) * k * matrices * item;
  }
  if (first.stacking == Stacking::kGroupsOfK) sizes.steps += 0.5;
  for (const Product& product : member.products)
    sizes.bytes_of_row += is_stored(site, member, product) ? real(first.n()) * item_size(first.value().dtype()) : 0;
  if (member.epilogue) {
    sizes.instructions = member.epilogue->cost.instructions / weights;
    sizes.bytes_of_row += real(first.n()) * (member.epilogue->cost.bytes - weights * item);
  }
  return sizes;
}

}  // namespace

std::vector<size_t> Member::positions() const {
  std::vector<size_t> all = {products[0].position};
  if (products.back().position != all[0]) all.push_back(products.back().position);
  if (epilogue) all.push_back(epilogue_position);
  return all;
}

Member with_epilogue(const Site& site, const Product& product) {
  for (size_t later = product.position + 1; later < reach_from(site, product.position); ++later) {
    const Launch& launch = site.launches[later];
    if (product.gives_floats() || !launch.is_loops() || !launch.reads(product.value())) continue;
    if (std::optional<Member> member = fit_member(site, product, later)) return *std::move(member);
  }
  return {{product}};
}

Members find_siblings(const Site& site, const Member& first) {
  Members all = {first};
  const Product& product = first.products[0];
  for (size_t later = product.position + 1; later < reach_from(site, product.position); ++later) {
    if (first.products.size() > 1 || all.size() == kMostMembers) break;
    std::optional<Product> other = product_at(site, later);
    if (!other || !are_siblings(product, *other)) continue;
    int64_t mirror = mirror_of(all);
    const Member& added = all.emplace_back(with_epilogue(site, *other));
    bool has_other_mirror = mirror != 0 && mirror_of({added}) != 0 && mirror_of({added}) != mirror;
    if (added.products.size() > 1 || has_other_mirror || count_operands(all) > kMostOperands || !find_place(site, all))
      all.pop_back();
  }
  all.erase(all.begin());
  return all;
}

std::optional<size_t> find_place(const Site& site, const Members& members) {
  std::vector<size_t> positions;
  for (const Member& member : members) {
    std::vector<size_t> own = member.positions();
    for (size_t position : own) {
      auto depends = [&](size_t other) {
        return other == position || site.launches[position].needs(site.launches[other]) ||
               site.launches[other].needs(site.launches[position]);
      };
      if (std::ranges::any_of(positions, depends)) return std::nullopt;
    }
    if (own.size() == 3 && site.launches[own[1]].needs(site.launches[own[0]])) return std::nullopt;
    positions.insert(positions.end(), own.begin(), own.end());
  }
  return find_common_place(site.launches, std::move(positions));
}

HopperProblem problem_of(const Site& site, const Members& members) {
  const Product& first = members[0].products[0];
  HopperProblem problem{.is_b_k_major = is_k_major(first.terms[0].b),
                        .weights = std::ssize(members[0].products),
                        .mirror = mirror_of(members),
                        .loaded_registers = plan_loads(members).registers,
                        .groups = first.is_grouped() ? first.matrices.value() : 0,
                        .has_groups_of_rows = first.stacking == Stacking::kGroupsOfM,
                        .most_splits = first.stacking == Stacking::kNone && !first.gives_floats() ? INT64_MAX : 1};
  for (const Member& member : members) {
    const Product& product = member.products[0];
    bool has_own_a = &member == members.data() || !is_same(product.terms[0].a, first.terms[0].a);
    problem.members.push_back(sizes_of(site, member, has_own_a));
    const auto& [a, b] = product.terms[0];
    problem.has_aligned_lines &= line_stride(a).value() % kPanelSide == 0 && line_stride(b).value() % kPanelSide == 0;
    int64_t least_steps =
        divide_up(a.sizes[1].range().low, kPanelSide) * (product.windows ? product.windows->taps() : 1);
    problem.most_splits = std::min(problem.most_splits, least_steps);
  }
  return problem;
}

bool is_stored(const Site& site, const Member& member, const Product& product) {
  return !member.epilogue || site.readers.at(product.value()) > 1;
}

}  // namespace fulmen::kernels
