#include "torch/runner/graphed_runner.h"

#include <algorithm>

#include "runtime/graph_analysis.h"
#include "torch/bridge.h"

namespace fulmen::torch {
namespace {

constexpr size_t kCallsBeforeCapture = 3;
constexpr size_t kOverdue = SIZE_MAX / 2;  // As a number of misses.
constexpr size_t kMostFailures = 3;
constexpr size_t kMostGraphs = 64;
constexpr size_t kMostGraphsForOneSize = 4;
constexpr size_t kMostEntries = 1024;
constexpr size_t kCallsUntilStale = 1024;
constexpr size_t kCallsForEachRareMove = 32;
constexpr ptrdiff_t kMostBytesToCopyAll = ptrdiff_t{1} << 30;
constexpr ptrdiff_t kMostBytesToCopySome = ptrdiff_t{256} << 20;
constexpr ptrdiff_t kSmallBytes = 64 << 10;

class Claim {
 public:
  explicit Claim(bool& flag) : flag_(flag = true) {}
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() { flag_ = false; }

 private:
  bool& flag_;
};

}  // namespace

GraphedRunner::GraphedRunner(const Trace& trace, std::shared_ptr<GraphPool> pool, std::vector<bool> is_temporary,
                             size_t saved_count)
    : runner_(trace), pool_(std::move(pool)), is_temporary_(std::move(is_temporary)), saved_count_(saved_count) {
  if (pool_->use != GraphPool::Use::kNever) device_ = capturable_device(runner_.plan());
  if (device_ && !kernels::has_streams()) device_.reset();
  if (!device_) return;
  for (const Expr& symbol : symbols_in(trace)) symbols_.push_back(symbol_index(symbol));
  if (symbols_.empty() && !is_worthwhile({})) device_.reset();
  addresses_.resize(trace.inputs.size());
  is_temporary_.resize(trace.inputs.size());
  movements_.resize(trace.inputs.size());
  is_unread_ = unread_inputs(runner_.plan());
}

bool GraphedRunner::is_worthwhile(const Numbers& numbers) const {
  if (pool_->use == GraphPool::Use::kAlways) return true;
  size_t lent = !has_borrower || has_borrower(numbers) ? saved_count_ : 0;
  return is_bound_by_launches(runner_.plan(), numbers, draws_between_graphs(), lent);
}

bool GraphedRunner::draws_between_graphs() const {
  return std::ranges::any_of(runner_.plan().steps, is_draw) &&
         !(bridge().is_only_thread() && can_capture_draws(runner_.plan()));
}

GraphedRunner::Entry& GraphedRunner::entry_for(const Numbers& numbers) {
  Numbers key;
  for (int symbol : symbols_) key.push_back(numbers[symbol]);
  if (entries_.size() >= kMostEntries)
    std::erase_if(entries_, [](const auto& entry) { return entry.second.graphs.empty(); });
  return entries_[key];
}

Tensors GraphedRunner::run(Tensors inputs, const Numbers& numbers) {
  std::optional<Tensors> results = replay(inputs, numbers);
  return results ? *std::move(results) : runner_.run(std::move(inputs), numbers);
}

std::optional<Tensors> GraphedRunner::replay(Tensors& inputs, const Numbers& numbers) {
  if (std::optional<Tensors> results = stand_in_.is_valid() ? std::nullopt : replay_graph(inputs, numbers))
    return results;
  if (pool_->captures > 0) redeem_all(inputs);
  if (!stand_in_.is_valid()) return std::nullopt;
  nb::list given = to_list(std::exchange(inputs, {}));
  return leaves(stand_in_(given, nb::bytes(numbers.data(), numbers.size() * sizeof(int64_t))));
}

std::optional<Tensors> GraphedRunner::replay_graph(Tensors& inputs, const Numbers& numbers) {
  if (!device_ || pool_->is_busy || bridge().current_cuda_device() != device_->index ||
      kernels::is_capturing(device_->index, current_stream(*device_))) {
    return std::nullopt;
  }
  Claim claim(pool_->is_busy);
  Entry& entry = entry_for(numbers);
  std::shared_ptr<Loan> loan = loan_among(inputs);
  bool is_resident = loan && loan->is_resident();
  bool has_owners = loan && !loan->lender->owners.empty();
  auto borrows = [&](const CapturedPlan& graph) { return graph.borrows_from(loan->lender); };
  if (loan && !has_owners && std::ranges::none_of(entry.graphs, borrows)) redeem_all(inputs);
  if (!may_have_graph(entry, inputs)) return std::nullopt;
  auto accepts = [&](const CapturedPlan& graph) { return graph.accepts(addresses_); };
  auto known =
      std::ranges::find_if(entry.graphs, [&](const auto& graph) { return loan && borrows(graph) && accepts(graph); });
  if (known == entry.graphs.end()) known = std::ranges::find_if(entry.graphs, accepts);
  // Backward is captured again after each capture of forward, to find the saved values where they now are.
  bool follows_forward = is_resident && has_owners;
  if (known != entry.graphs.end()) {
    if (!known->is_stale() && !follows_forward) return known->replay(runner_, inputs, numbers, addresses_, *pool_);
    entry.graphs.erase(known);
    entry.misses = kOverdue;
  }
  if (follows_forward && entry.captures > 0) entry.misses = kOverdue;
  ++entry.misses;
  bool is_cut = draws_between_graphs();
  if (is_cut && entry.drawn.empty()) {
    redeem_all(inputs);
    Tensors outputs = rehearse(runner_, std::move(inputs), numbers, entry.drawn);
    if (entry.drawn.empty()) device_.reset();
    return outputs;
  }
  const CapturedPlan* graph = capture_if_due(entry, inputs, numbers, is_cut, is_resident ? loan.get() : nullptr);
  if (graph == nullptr) return std::nullopt;
  return graph->replay(runner_, inputs, numbers, addresses_, *pool_);
}

// False if the inputs are laid out in a new way, which starts the entry afresh.
bool GraphedRunner::find_addresses(Entry& entry, const Tensors& inputs) {
  nb::object settings = runner_.calls_pytorch() ? bridge().read_library_settings() : nb::none();
  bool is_usual = entry.settings.is_valid() && entry.settings.equal(settings);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (is_unread_[i]) continue;
    const nb::object& input = peek(inputs[i]);
    void* address = nullptr;
    if (is_usual) {
      const std::optional<TensorSpec>& spec = entry.specs[i];
      is_usual = spec ? spec->fit(input, &address) <= TensorSpec::Fit::kSameLayout : !is_tensor(input);
    }
    if (!is_usual) address = const_cast<char*>(byte_range(input).begin);
    void* previous = std::exchange(addresses_[i], address);
    if (previous != address && previous != nullptr) movements_[i] = {movements_[i].count + 1, calls_};
  }
  if (is_usual) return true;
  size_t misses = entry.settings.is_valid() ? 1 : entry.misses + 1;
  entry = {.settings = settings, .misses = misses, .captures = entry.captures};
  for (size_t i = 0; i < inputs.size(); ++i) {
    entry.specs.emplace_back();
    if (!is_unread_[i] && is_on_gpu(peek(inputs[i]))) entry.specs.back().emplace(type_of(peek(inputs[i])));
  }
  return false;
}

bool GraphedRunner::make_room() {
  size_t count = 0;
  for (auto& [key, entry] : entries_) {
    if (entry.last_call + kCallsUntilStale < calls_) entry.graphs.clear();
    count += entry.graphs.size();
  }
  return count < kMostGraphs;
}

// An input that moved once, as weights do when they are replaced, is expected to stay where it now is.
// A temporary stays in place only by the allocator's chance, which is not worth taking for a small one.
std::vector<CapturedPlan::Access> GraphedRunner::choose_access(const Tensors& inputs) const {
  using enum CapturedPlan::Access;
  std::vector<CapturedPlan::Access> access(inputs.size(), kInPlace);
  std::vector<std::pair<size_t, ptrdiff_t>> restless;
  ptrdiff_t total = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    auto [count, last_call] = movements_[i];
    bool keeps_moving = last_call == calls_ || (count > 1 && count * kCallsForEachRareMove > calls_);
    if (is_unread_[i] || !is_tensor(inputs[i])) access[i] = kNone;
    if (!is_unread_[i] && token_of(inputs[i]) != nullptr) access[i] = kBorrowed;
    if (access[i] != kInPlace || std::ranges::count(runner_.plan().written_inputs, i) > 0) continue;
    ByteRange memory = byte_range(inputs[i]);
    if (!keeps_moving && !(is_temporary_[i] && memory.end - memory.begin <= kSmallBytes)) continue;
    total += restless.emplace_back(i, memory.end - memory.begin).second;
  }
  ptrdiff_t room = total <= kMostBytesToCopyAll ? total : kMostBytesToCopySome;
  for (auto [input, bytes] : restless) {
    if (bytes > room) continue;
    access[input] = kCopied;
    room -= bytes;
  }
  return access;
}

bool GraphedRunner::may_have_graph(Entry& entry, const Tensors& inputs) {
  ++calls_;
  // Most numbers never come again, and are not worth a look at the inputs.
  if (!symbols_.empty() && !entry.settings.is_valid() && entry.misses == 0) {
    entry.misses = 1;
    return false;
  }
  if (!entry.is_worthwhile || !find_addresses(entry, inputs)) return false;
  entry.last_call = calls_;
  return true;
}

// `resident` is the loan that the inputs came from, unless it had been evicted before this call.
const CapturedPlan* GraphedRunner::capture_if_due(Entry& entry, const Tensors& inputs, const Numbers& numbers,
                                                  bool is_cut, Loan* resident) {
  // Addresses that never settle get ever fewer captures.
  size_t patience = kCallsBeforeCapture << std::min<size_t>(
                        std::max(entry.captures, kMostGraphsForOneSize) - kMostGraphsForOneSize, 16);
  if (entry.misses < patience) return nullptr;
  if (resident != nullptr && resident->lender->owners.empty() && is_worthwhile(numbers))
    resident->lender->is_stale = true;
  if (std::shared_ptr<Loan> loan = loan_among(inputs); loan && loan->lender->owners.empty()) {
    std::erase_if(entry.graphs, [&](const CapturedPlan& graph) { return graph.borrows_from(loan->lender); });
    return nullptr;
  }
  entry.misses = 0;
  if (entry.graphs.size() == kMostGraphsForOneSize) entry.graphs.erase(entry.graphs.begin());
  entry.is_worthwhile = is_worthwhile(numbers);
  if (!entry.is_worthwhile || !make_room()) return nullptr;
  ++entry.captures;
  try {
    require(bridge().allocator_suits_graphs(device_->index));
    entry.graphs.emplace_back(runner_, inputs, numbers, choose_access(inputs), is_cut ? entry.drawn : DrawnTypes(),
                              saved_count_, *device_, *pool_);
    failures_ = 0;
    return &entry.graphs.back();
  } catch (const nb::python_error& error) {
    if (is_interruption(error)) throw;
    if (!error.matches(PyExc_TimeoutError))
      note_failure(text_of(error.value()), !error.matches(bridge().torch.attr("OutOfMemoryError")));
  } catch (const std::runtime_error& error) {
    note_failure(error.what(), true);
  } catch (const Declined&) {
    device_.reset();
  }
  return nullptr;
}

// The cause may have been another thread's, so the first failures are not final.
void GraphedRunner::note_failure(const std::string& reason, bool warns) {
  if (++failures_ < kMostFailures) return;
  device_.reset();
  if (warns) bridge().warn_of_failed_capture(reason.c_str());
}

}  // namespace fulmen::torch
