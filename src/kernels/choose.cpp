#include "kernels/choose.h"

#include <algorithm>

namespace fulmen::kernels {
namespace {

struct Entry {
  const Template* owner;
  Candidate candidate;
  bool is_forced = false;

  double time() const { return candidate.time - candidate.saved; }
};

}  // namespace

Choice choose(Site& site, std::span<const Template* const> templates, const Options& options) {
  std::vector<Entry> entries;
  std::vector<Verdict> refusals;
  bool has_library = false;
  site.is_deterministic = options.is_deterministic;
  const auto* settled = dynamic_cast<const Settled*>(site.op().attachment.get());
  for (const Template* each : templates) {
    if (!each->handles(site.op())) continue;
    auto forced = options.forced.find(each->name);
    site.is_forced =
        settled != nullptr ? std::ranges::count(settled->templates, each->name) > 0 : forced != options.forced.end();
    Answer answer = each->propose(site);
    std::string wanted = forced != options.forced.end() ? forced->second : "";
    if (auto* all = std::get_if<Candidates>(&answer); all != nullptr && !wanted.empty()) {
      std::erase_if(*all, [&](const Candidate& candidate) { return candidate.configuration != wanted; });
      if (all->empty()) answer = Refusal{cat("it does not offer the configuration ", wanted)};
    }
    if (const auto* refusal = std::get_if<Refusal>(&answer)) {
      refusals.push_back({.name = cat(each->name), .refusal = refusal->reason});
      continue;
    }
    for (Candidate& candidate : std::get<Candidates>(answer)) {
      entries.push_back({each, std::move(candidate), site.is_forced});
      has_library |= each->kind == Template::kLibrary;
    }
  }
  if (!has_library) entries.push_back({nullptr, {.time = site.library_time()}});
  std::ranges::stable_sort(entries, {}, [](const Entry& entry) { return std::pair(!entry.is_forced, entry.time()); });

  Selection selection{site.launch().op};
  for (const Entry& entry : entries) {
    selection.verdicts.push_back(
        {entry.owner != nullptr ? cat(entry.owner->name) : "pytorch", entry.candidate.configuration, entry.time()});
  }
  std::ranges::move(refusals, std::back_inserter(selection.verdicts));
  return {entries[0].owner, std::move(entries[0].candidate), std::move(selection)};
}

Selection choose_alone(const OpRef& op, const Options& options) {
  Trace trace{.inputs = op->args.tensors(), .ops = {op}, .outputs = op->results};
  Graph graph(trace, options.enabled);
  Launches launches = {op_launch(graph, op)};
  ValueMap<size_t> readers = count_readers(launches, graph, trace.outputs);
  Site site{trace, graph, launches, 0, readers, options.target, options.is_inference};
  return choose(site, options.templates, options).selection;
}

}  // namespace fulmen::kernels
