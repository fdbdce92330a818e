#include "fusion/select.h"

#include <algorithm>
#include <utility>

#include "base/interruption.h"
#include "kernels/choose.h"
#include "ops/collectives.h"

namespace fulmen::fusion {
namespace {

using namespace kernels;

bool is_for_small_steps(const Template* each) { return each != nullptr && each->kind == Template::kSmallStepKernel; }

void apply(const Candidate& candidate, size_t position, Launches& launches) {
  if (!candidate.build) return;
  Launch built = candidate.build();
  launches[position] = {};
  for (size_t other : candidate.absorbed) launches[other] = {};
  size_t place = candidate.place.value_or(position);
  ValueSet awaited(built.results.begin(), built.results.end());
  Launches followers = {std::move(built)};
  size_t next = position;
  for (size_t between = position; between <= place; ++between) {
    Launch launch = std::exchange(launches[between], {});
    bool follows = std::ranges::any_of(launch.arguments, [&](const Value& value) { return awaited.contains(value); });
    if (follows) awaited.insert(launch.results.begin(), launch.results.end());
    if (between != place) (follows ? followers.emplace_back() : launches[next++]) = std::move(launch);
  }
  std::ranges::move(followers, launches.begin() + static_cast<ptrdiff_t>(next));
}

// Has `decide` choose for each op, in the turn of the first of `templates` that handles it.
void select(Launches& launches, const Trace& trace, const Graph& graph, const Options& options,
            std::span<const Template* const> templates, const std::function<std::optional<Choice>(Site&)>& decide) {
  bool has_collectives = collectives::has_collectives(trace);
  ValueSet decided;
  for (const Template* first : templates) {
    std::optional<ValueMap<size_t>> readers;
    for (size_t position = 0; position < launches.size(); ++position) {
      const Op* op = launches[position].op.get();
      if (op == nullptr || op->results.empty() || !first->handles(*op)) continue;
      if (!decided.insert(op->result()).second || !options.enabled(op->result().device())) continue;
      check_for_interruption();
      if (!readers) readers = count_readers(launches, graph, trace.outputs);
      Site site{trace, graph, launches, position, *readers, options.target, options.is_inference, has_collectives};
      bool is_recorded = dynamic_cast<const Settled*>(op->attachment.get()) != nullptr;
      std::optional<Choice> choice = decide(site);
      if (!choice) continue;
      apply(choice->candidate, position, launches);
      if (options.record != nullptr && !is_recorded) options.record->push_back(std::move(choice->selection));
    }
    drop_joined(launches);
  }
}

}  // namespace

void select_for_small_steps(Launches& launches, const Trace& trace, const Graph& graph, const Options& options) {
  std::vector<const Template*> small;
  std::ranges::copy_if(options.templates, std::back_inserter(small), is_for_small_steps);
  select(launches, trace, graph, options, small, [&](Site& site) -> std::optional<Choice> {
    auto has_candidate = [](const Verdict& verdict) { return verdict.refusal.empty(); };
    // The others are not asked twice where PyTorch is the only candidate so far.
    if (std::ranges::count_if(choose(site, small, options).selection.verdicts, has_candidate) == 1) return std::nullopt;
    Choice choice = choose(site, options.templates, options);
    return is_for_small_steps(choice.winner) ? std::optional(std::move(choice)) : std::nullopt;
  });
}

void select_templates(Launches& launches, const Trace& trace, const Graph& graph, const Options& options) {
  select(launches, trace, graph, options, options.templates,
         [&](Site& site) { return choose(site, options.templates, options); });
}

}  // namespace fulmen::fusion
