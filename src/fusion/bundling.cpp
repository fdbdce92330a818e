#include "fusion/bundling.h"

#include <algorithm>
#include <map>

#include "kernels/bundle/bundle.h"

namespace fulmen::fusion {
namespace {

using namespace kernels;

struct Rule {
  int64_t most_elements;  // A larger kernel takes much longer than its launch.
  size_t reach;
  bool is_for_side_kernels;
};
constexpr Rule kSmallKernels{1 << 18, 2 * kReach, false};
constexpr Rule kSideKernels{1 << 22, 4 * kReach, true};

// A side kernel's code is compiled again in every bundle that it joins.
constexpr size_t kMostInstructionsOfSideKernel = 32;

// These bound a bundle's code, its parameters, and the temporaries that live longer because of it.
constexpr size_t kMostInstructions = 600;
constexpr size_t kMostBuffers = 192;
constexpr int64_t kMostHeldBytes = 32 << 20;

int64_t elements_of(const Launch& launch) { return guess(launch.program.kept * launch.program.reduced); }

// The launches before which something may run.
struct Places {
  size_t first, last;

  Places operator&(Places other) const { return {std::max(first, other.first), std::min(last, other.last)}; }
  bool is_empty() const { return first > last; }
};

class Bundler {
 public:
  Bundler(Launches& launches, const Rule& rule) : launches_(launches), rule_(rule) {
    ValueMap<size_t> first_reader;
    size_t fence = launches.size();
    deadlines_.resize(launches.size());
    is_read_.resize(launches.size());
    for (size_t position = launches.size(); position-- > 0;) {
      const Launch& launch = launches[position];
      if (launch.overwrites()) fence = position;
      deadlines_[position] = fence;
      for (const Value& result : launch.results) {
        made_by_[result] = position;
        if (!first_reader.contains(result)) continue;
        is_read_[position] = true;
        deadlines_[position] = std::min(deadlines_[position], first_reader[result]);
      }
      for (const Value& argument : launch.arguments) first_reader[argument] = position;
    }
    for (size_t position = 0; position < launches.size(); ++position) {
      is_waiting_.push_back(can_be_member(position));
      ready_at_.push_back(position + 1);
    }
  }

  void run() {
    std::multimap<size_t, Launch> bundles;
    for (size_t seed = 0; seed < launches_.size(); ++seed) {
      if (!is_waiting_[seed]) continue;
      std::vector<size_t> members = gather(seed);
      for (size_t member : members) is_waiting_[member] = false;
      if (members.size() == 1 && rule_.is_for_side_kernels) continue;
      size_t place = seed;
      std::vector<const Launch*> parts;
      for (size_t member : members) {
        place = std::max(place, places_of(member).first);
        parts.push_back(&launches_[member]);
      }
      bundles.emplace(place, bundle(parts));
      for (size_t member : members) {
        ready_at_[member] = place;
        launches_[member] = {};
      }
    }
    Launches all;
    auto next = bundles.begin();
    for (size_t position = 0; position <= launches_.size(); ++position) {
      for (; next != bundles.end() && next->first == position; ++next) all.push_back(std::move(next->second));
      if (position < launches_.size()) all.push_back(std::move(launches_[position]));
    }
    launches_ = std::move(all);
    drop_joined(launches_);
  }

 private:
  bool can_be_member(size_t position) const {
    const Launch& launch = launches_[position];
    if (!launch.can_be_hook() || launch.is_final || elements_of(launch) > rule_.most_elements) return false;
    if (!rule_.is_for_side_kernels) return true;
    auto is_temporary = [&](const Value& argument) { return made_by_.contains(argument); };
    auto is_fixed = [](const Value& argument) { return !is_symbolic(argument.type()); };
    return launch.destinations.empty() && launch.program.instructions.size() <= kMostInstructionsOfSideKernel &&
           launch.program.kept.is_constant() && std::ranges::all_of(launch.arguments, is_fixed) &&
           (!is_read_[position] || std::ranges::none_of(launch.arguments, is_temporary));
  }

  // Empty if it needs a kernel whose place is not yet settled.
  Places places_of(size_t position) const {
    Places places{0, deadlines_[position]};
    for (const Value& argument : launches_[position].arguments) {
      auto maker = made_by_.find(argument);
      if (maker == made_by_.end()) continue;
      places.first = std::max(places.first, is_waiting_[maker->second] ? SIZE_MAX : ready_at_[maker->second]);
    }
    return places;
  }

  int64_t held_bytes(size_t position) const {
    int64_t bytes = 0;
    for (const Value& value : is_read_[position] ? launches_[position].results : launches_[position].arguments)
      bytes += made_by_.contains(value) ? guess(value.numel()) * item_size(value.dtype()) : 0;
    return bytes;
  }

  std::vector<size_t> gather(size_t seed) const {
    std::vector<size_t> members;
    Places common{0, launches_.size()};
    size_t instructions = 0;
    size_t buffers = 0;
    int64_t bytes = 0;
    for (size_t position = seed; position < launches_.size(); ++position) {
      const loops::Program& program = launches_[position].program;
      if (position > seed + rule_.reach) return up_to_largest(std::move(members));
      if (!is_waiting_[position] || program.device != launches_[seed].program.device) continue;
      Places narrowed = common & places_of(position);
      if (narrowed.is_empty()) continue;
      instructions += program.instructions.size();
      buffers += program.buffers.size();
      bytes += held_bytes(position);
      bool is_full = instructions > kMostInstructions || buffers > kMostBuffers || bytes > kMostHeldBytes;
      if (is_full && position != seed) return up_to_largest(std::move(members));
      members.push_back(position);
      common = narrowed;
    }
    return members;
  }

  // Bundles that end at the same point of a model's layers are equal, and share their code.
  std::vector<size_t> up_to_largest(std::vector<size_t> members) const {
    if (!rule_.is_for_side_kernels) return members;
    auto later_half = std::span(members).subspan(members.size() / 2);
    auto elements = [&](size_t member) { return elements_of(launches_[member]); };
    size_t largest = *std::ranges::max_element(later_half.rbegin(), later_half.rend(), {}, elements);
    std::erase_if(members, [&](size_t member) { return member > largest; });
    return members;
  }

  Launches& launches_;
  const Rule& rule_;
  ValueMap<size_t> made_by_;
  std::vector<size_t> ready_at_, deadlines_;  // The first place after each launch, and its own last one.
  std::vector<bool> is_read_;                 // By another launch.
  std::vector<bool> is_waiting_;              // To join a bundle.
};

}  // namespace

void bundle_small_kernels(Launches& launches) { Bundler(launches, kSmallKernels).run(); }

void bundle_side_kernels(Launches& launches) { Bundler(launches, kSideKernels).run(); }

}  // namespace fulmen::fusion
