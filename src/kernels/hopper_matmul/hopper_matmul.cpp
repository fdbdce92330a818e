#include "kernels/hopper_matmul/hopper_matmul.h"

#include <algorithm>
#include <cmath>

#include "kernels/hopper_matmul/kernel.h"
#include "kernels/matmul/library.h"
#include "ops/matmul.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kLeastMeasuredN = 32;

struct Caution {
  double margin;  // The estimate is divided by this, so that its error does not decide.
  // Of the library. A shorter matmul gains too little for the time that the kernel takes to compile.
  double least_time;
};
constexpr Caution kWithNeighbours = {0.95, 6};

// Alone it has to beat the library's tuned algorithm. Short calls may also run side by side in a CUDA graph.
constexpr Caution kAlone = {0.9, 40};

// The library's call takes the host much longer than a launch does, or keeps the next kernel from starting early.
constexpr Caution kForShortCalls = {1, 6};

double separate_time(const Member& member) {
  double time = member.products[0].library_time;
  if (!member.epilogue) return time;
  if (member.epilogue->partner == Epilogue::kOtherResult) time += member.products[1].library_time;
  const loops::Program& program = member.epilogue->program;
  return time +
         separate_epilogue_time(member.epilogue->cost, static_cast<double>(guess(program.kept * program.reduced)));
}

class Proposal {
 public:
  Proposal(const Site& site, const Product& product) : site_(site), product_(product) {}

  Candidates run() {
    Member first = with_epilogue(site_, product_);
    Members members = {first};
    for (Member& sibling : find_siblings(site_, first)) members.push_back(std::move(sibling));
    if (site_.is_forced) {
      add(members, "");
      return std::move(all_);
    }
    for (; !members.empty(); members.pop_back())
      add(members, members.size() > 1 ? cat(members.size(), "-siblings") : "");
    if (first.epilogue) add({{{product_}}}, "without-epilogue");
    return std::move(all_);
  }

 private:
  Caution caution_for(const Members& members) const {
    if (product_.windows || (site_.is_inference && is_short(guess(product_.m())))) return kForShortCalls;
    bool is_plain = product_.stacking == Stacking::kNone && site_.op().is(ops::kMatmul);
    return members.size() == 1 && !members[0].epilogue && is_plain ? kAlone : kWithNeighbours;
  }

  std::vector<HopperTiling> tilings(const Members& members) const {
    HopperProblem problem = problem_of(site_, members);
    return hopper_tilings({&problem, 1}, site_.target.gpu);
  }

  void add(const Members& members, const std::string& configuration) {
    Caution caution = caution_for(members);
    Candidate candidate{
        .configuration = configuration, .saved = -product_.library_time, .place = find_place(site_, members)};
    for (const Member& member : members) {
      std::ranges::copy(member.positions(), std::back_inserter(candidate.absorbed));
      double by_itself =
          &member == members.data() ? HUGE_VAL : tilings({member})[0].time / caution_for({member}).margin;
      candidate.saved += std::min(separate_time(member), by_itself);
    }
    std::erase(candidate.absorbed, site_.position);
    if (!site_.is_forced && product_.library_time + candidate.saved < caution.least_time) return;
    // The library suits its tiles to each value of a symbolic M.
    if (!site_.is_forced && caution.least_time == kAlone.least_time && !product_.m().is_constant()) return;
    auto offer = [&](const std::string& tiling, double time) {
      all_.push_back(candidate);
      if (!tiling.empty()) all_.back().configuration = tiling;
      all_.back().time = time / caution.margin;
      all_.back().build = [&site = site_, members, tiling] { return join_members(site, members, tiling); };
    };
    std::vector<HopperTiling> all = tilings(members);
    offer("", all[0].time);
    for (const HopperTiling& tiling : site_.is_forced ? all : std::vector<HopperTiling>())
      offer(tiling.name(), tiling.time);
  }

  const Site& site_;
  const Product& product_;
  Candidates all_;
};

// The kernel is registered twice, since short matmuls must choose their neighbours before those are bundled.
struct HopperMatmulTemplate final : Template {
  using Template::Template;

  bool handles(const Op& op) const override { return is_product(op) && op.result().device().is_cuda(); }

  Answer propose(const Site& site) const override {
    std::variant<Refusal, Product> found = find_product(site, site.position);
    if (const auto* refusal = std::get_if<Refusal>(&found)) return *refusal;
    const Product& product = std::get<Product>(found);
    if (site.is_forced) return propose_hopper(site, product);
    bool is_plain = site.op().is(ops::kMatmul) && !product.is_grouped();
    bool is_in_small_step = is_plain && site.is_inference && is_short(guess(product.m()));
    if (is_in_small_step != (kind == kSmallStepKernel)) return Refusal{"the same kernel competes under its other name"};
    int64_t least_m = is_in_small_step ? kMmaRows + 1 : kLeastLargeM;
    if (is_plain && (guess(product.m()) < least_m || guess(product.n()) < kLeastMeasuredN) &&
        !(is_in_small_step && !product.m().is_constant())) {
      return Refusal{"it has not been measured with so small an M or N"};
    }
    return propose_hopper(site, product);
  }
};

}  // namespace

bool is_short(int64_t m) { return m <= kLeastLargeM; }

Answer propose_hopper(const Site& site, const Product& product) {
  Candidates all = Proposal(site, product).run();
  if (!all.empty()) return all;
  return Refusal{product.m().is_constant() ? "it is too short to repay compiling a kernel"
                                           : "M is symbolic, and there are no neighbours to gain from"};
}

const Template& hopper_matmul_template() {
  static const HopperMatmulTemplate kTemplate("hopper_matmul", Template::kKernel);
  return kTemplate;
}

const Template& short_hopper_matmul_template() {
  static const HopperMatmulTemplate kTemplate("short_hopper_matmul", Template::kSmallStepKernel);
  return kTemplate;
}

}  // namespace fulmen::kernels
