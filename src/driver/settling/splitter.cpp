#include "driver/settling/splitter.h"

#include <algorithm>
#include <utility>

#include "interpreter/refusal.h"
#include "torch/numbers/symbolic_node.h"

namespace fulmen::driver {
namespace {

using interpreter::Site;

// The innermost frame of the program in which the piece can end, or else any. `sites.size()` if there is none.
size_t place_to_stop(const std::vector<Site>& sites) {
  auto found = std::ranges::find_if(sites, [](const Site& site) { return site.can_stop && site.is_program; });
  return (found != sites.end() ? found : std::ranges::find_if(sites, &Site::can_stop)) - sites.begin();
}

bool has_loops(std::span<const Site> sites) {
  return std::ranges::any_of(sites, [](const Site& site) { return site.is_resumable && !site.loops.empty(); });
}

bool is_arithmetic(const OpRef& op) {
  if (!op->body.empty()) return std::ranges::any_of(op->body, is_arithmetic);
  return !is_view(*op) && std::ranges::any_of(op->results, [](const Value& x) { return is_differentiable(x.dtype()); });
}

}  // namespace

Splitter::Splitter(Call& call, const Options& options, Misses& misses, Segmenter& segmenter)
    : call_(call), options_(options), misses_(misses), settling_(misses.settling()), segmenter_(segmenter) {
  segmenter.scalars().on_decision = [this] {
    if (!pending_) pending_ = suspect_decision();
  };
}

void Splitter::before_instruction(uint64_t site) {
  auto found = settling_.real_instructions.find(site);
  if (found == settling_.real_instructions.end() || !is_active()) return;
  if (Sites sites = segmenter_.capture().sites(); sites[0].can_stop)
    refuse(sites, 0, found->second, !found->second.empty());
}

void Splitter::after_instruction() {
  note_arithmetic();
  if (std::optional<Decision> decision = std::exchange(pending_, std::nullopt)) respond(*decision);
  if (call_.is_resumed()) refuse_changing_pins();
}

void Splitter::before_cut() {
  if (std::optional<Decision> decision = suspect_decision()) respond(*decision);
}

void Splitter::before_guard(const std::function<std::string()>& path) {
  if (!misses_.has_changes() || call_.is_recovering || is_retracing()) return;
  const std::string* cause = misses_.cause_of_changes(path());
  if (cause == nullptr) return;
  Sites sites = segmenter_.capture().sites();
  size_t index = place_to_stop(sites);
  if (is_active() && settling_.suspects.contains(cat(segmenter_.capture().user_line()))) share_loops(sites, index);
  refuse(sites, index, *cause, !call_.is_resumed());
}

void Splitter::before_measuring(nb::handle sequence) {
  auto is_this = [&](const nb::object& ragged) { return ragged.is(sequence); };
  if (std::ranges::none_of(call_.summary.ragged, is_this) || !is_active() || is_retracing()) return;
  Sites sites = segmenter_.capture().sites();
  refuse(sites, std::max(place_to_stop(sites), bookkeeping_depth(sites)), "", false);
}

// A symbol says less about a size than the winner would, so sizes are guarded until some winner has changed.
bool Splitter::computes_extreme(nb::handle pair, bool first_wins) {
  auto has_no_sizes = [&](nb::handle operand) {
    std::optional<Arg> number = torch::symbolic_from(operand);
    return !number || !number->is<Expr>() ||
           std::ranges::all_of(symbols_in(number->as<Expr>()), [&](const Expr& symbol) {
             return segmenter_.scalars().is_programs_number(symbol_index(symbol));
           });
  };
  if (options_.arguments_vary && has_no_sizes(pair[0]) && has_no_sizes(pair[1])) return true;
  return segmenter_.stage().ask([&] {
    Observations& observations = segmenter_.symbolizer().observations();
    const interpreter::Frame& frame = *segmenter_.capture().frame();
    bool has_changed = observations.observe(cat("extreme ", frame.site(frame.next)), first_wins ? 1 : 0) != 0;
    return observations.observe("extremes", has_changed ? 1 : 0) != 0;
  });
}

std::optional<Splitter::Decision> Splitter::suspect_decision() const {
  if (settling_.suspects.empty() || !is_active() || segmenter_.capture().frame() == nullptr) return std::nullopt;
  std::string line = cat(segmenter_.capture().user_line());
  if (!settling_.suspects.contains(line)) return std::nullopt;
  return Decision{segmenter_.capture().sites(), std::move(line)};
}

void Splitter::note_arithmetic() {
  std::span ops = segmenter_.trace().ops;
  size_t earlier = std::min(std::exchange(op_count_, ops.size()), ops.size());
  if (std::ranges::none_of(ops.subspan(earlier), is_arithmetic)) return;
  const interpreter::Frame* frame = segmenter_.capture().frame();
  while (frame != nullptr && settling_.computing_frames.insert(frame->digest).second) frame = frame->caller;
}

// Refuses the instruction if it needed the exact value of a number, as `str` does, and has seen another before.
void Splitter::refuse_changing_pins() {
  const torch::Scalars& scalars = segmenter_.scalars();
  size_t count = scalars.assumptions.eliminated_count();
  if (std::exchange(eliminated_count_, count) == count || !is_active()) return;
  for (int symbol : scalars.assumptions.pinned_symbols()) {
    if (!pinned_.insert(symbol).second || !scalars.is_programs_number(symbol) || is_retracing()) continue;
    const std::string& path = scalars.origins().at(symbol).text;
    std::string key = cat(path, " at ", segmenter_.capture().user_line());
    if (segmenter_.symbolizer().observations().observe(key, scalars.assumptions.numbers()[symbol]) == 0) continue;
    Sites sites = segmenter_.capture().sites();
    refuse(sites, place_to_stop(sites), cat("it reads `", path, "`, which keeps changing"), false);
  }
}

void Splitter::respond(const Decision& decision) {
  const Sites& sites = decision.sites;
  const Settling::Suspect& suspect = settling_.suspects.at(decision.line);
  size_t index = place_to_stop(sites);
  if (suspect.is_lone) return share_loops(sites, index);
  size_t bookkeeping = bookkeeping_depth(sites);
  bool is_whole_call = bookkeeping > index && (!suspect.is_branch || has_loops(std::span(sites).first(bookkeeping)));
  if (is_whole_call) index = bookkeeping;
  share_loops(sites, index);
  // A branch in a loop's body has few paths once each turn is a piece.
  if (suspect.is_branch && !is_whole_call && has_loops(sites) && !misses_.suspects(decision.line)) return;
  refuse(sites, index, suspect.cause, suspect.is_noted);
}

// How many of the innermost frames only keep books, such as positions and masks. CPython runs their loops faster
// than pieces would, and there is nothing in them to fuse.
size_t Splitter::bookkeeping_depth(const Sites& sites) const {
  auto computes = [&](const Site& site) { return settling_.computing_frames.contains(site.frame); };
  size_t depth = std::ranges::find_if(sites, computes) - sites.begin();
  if (depth == sites.size() || options_.fullgraph) return 0;
  while (depth > 0 && !(sites[depth].can_stop && sites[depth].is_call)) --depth;
  return std::ranges::any_of(std::span(sites).first(depth), &Site::has_loop) ? depth : 0;
}

// Each loop around the site advances for real, so that its turns share their pieces.
void Splitter::share_loops(const Sites& sites, size_t first) {
  bool has_added = false;
  for (const Site& site : std::span(sites).subspan(first)) {
    for (uint64_t loop : site.loops)
      has_added |= site.is_resumable && settling_.real_instructions.try_emplace(loop).second;
  }
  if (has_added) start_again();
}

// It returns if the piece cannot end there.
void Splitter::refuse(const Sites& sites, size_t index, const std::string& cause, bool is_noted) {
  if (index == sites.size()) return;
  const Site& site = sites[index];
  bool runs_function = site.is_call && std::ranges::any_of(std::span(sites).first(index), &Site::is_function);
  if (runs_function && options_.fullgraph) return;
  is_noted = (is_noted || runs_function) && !cause.empty();
  if (site.stage < segmenter_.stage().index() && is_active()) {
    settling_.real_instructions[site.instruction] = is_noted ? cause : "";
    return start_again();
  }
  if (is_retracing() && !can_start_again()) return;
  split = {sites.size() - index, cause, is_noted, site.makes_value && !runs_function};
  settling_.has_split = true;
  throw interpreter::QuietlyUnsupported();
}

bool Splitter::can_start_again() {
  if (call_.journal.can_undo()) return true;
  if (!call_.path.empty()) call_.path.front().stage->retirement = "it is to be split at a guard that kept failing";
  return false;
}

void Splitter::start_again() {
  if (!can_start_again()) return;
  segmenter_.is_outdated = true;
  throw Unsupported("it keeps recompiling");
}

}  // namespace fulmen::driver
