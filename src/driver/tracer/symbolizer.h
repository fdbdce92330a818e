#pragma once

#include <map>

#include "driver/options.h"
#include "driver/stages/segment.h"
#include "interpreter/tensor_tracer.h"
#include "torch/numbers/scalars.h"

namespace fulmen::driver {

// The sizes and numbers that earlier compilations of one callable saw, by where they came from.
class Observations {
 public:
  // Notes a value. Gives 0 if it never changed, and otherwise a digest of all that it has been.
  int64_t observe(const std::string& key, int64_t value);

  // What the user last said of a dimension. An empty range pins it.
  std::unordered_map<std::string, Range> marks;

  struct Pins {
    std::map<std::string, int64_t> values;  // By what each symbol stood for.
    EagerCall::Effects effects;
    bool are_bound_to_change = false;
  };
  std::unordered_map<std::string, Pins> pins;  // By call site.

  // Dimensions with their sizes, and numbers at -1, that were symbolic in the earlier pieces of the call being traced.
  std::vector<std::pair<int, int64_t>> likely_to_vary;

  // One dimension of the tensors in a list, such as the labels of each image in a batch.
  struct Family {
    bool is_uneven = false;  // Within a call.
    bool varies = false;
    bool has_been_small = false;
  };
  std::unordered_map<std::string, Family> families;

  bool guards_layout_copies = false;  // Each at once, since one turned out to be a view when it was too late.
  bool rewinds_checkpoints = false;   // Each notes the generators' states, since the rerun of one needed them.
  bool cuts_before_raising = false;   // After a write, since one that came early was too large to save.
  bool makes_real_leaves = false;     // Since one that was only an op was needed as a tensor.
  bool inlines_subgraphs = false;     // The branches and loop bodies, since one could not be traced apart.

 private:
  struct Entry {
    int64_t first;
    uint64_t digest;
    bool has_changed = false;
  };
  std::unordered_map<std::string, Entry> entries_;
};

// Chooses which sizes and numbers are symbols, where they enter a tracing.
class Symbolizer {
 public:
  // Gives the answer to a question about this call, or what it was when the stage was first traced.
  using Ask = std::function<int64_t(const std::function<int64_t()>&)>;

  Symbolizer(torch::Scalars& scalars, Observations& observations, const Options& options, Ask ask)
      : scalars_(scalars), observations_(observations), options_(options), ask_(std::move(ask)) {}

  TensorType input_type(nb::handle tensor, Slot slot, const interpreter::Origin& origin);
  bool varies(nb::handle number, const interpreter::Origin& origin);
  nb::object number(nb::handle number, Slot slot, const std::string& subject);

  // How a result of a call that PyTorch makes for real gets its sizes.
  enum class Sizing : uint8_t { kFromSizes, kMaybeFromValues, kFromValues, kFromNumbers };
  TensorType outcome_type(nb::handle tensor, Slot slot, const std::string& subject, const Values& operands,
                          Sizing sizing);

  // A call that PyTorch cannot make on symbols pins them once. If they change after all, it is better made for real.
  void note_pins(const std::string& site, const std::vector<int>& symbols, const Values& operands,
                 EagerCall::Effects effects);
  const Observations::Pins* would_pin_anew(const std::function<std::string()>& site);  // Null if not.

  Observations& observations() { return observations_; }

 private:
  TensorType actual_type(nb::handle tensor);
  Expr input_size(const TensorType& actual, int dim, const interpreter::Origin& origin, bool may_vary);
  int64_t observe_input(const std::string& key, int dim, int64_t value);
  std::optional<Range> ragged_range(const std::string& key, int64_t value, bool has_changed);
  Shape strides(const Shape& sizes, const TensorType& actual, const std::string& subject, bool always_vary);
  int next_symbol() const { return static_cast<int>(scalars_.assumptions.numbers().size()); }

  torch::Scalars& scalars_;
  Observations& observations_;
  const Options& options_;
  Ask ask_;
  std::unordered_map<int64_t, Expr> by_digest_;
  std::unordered_map<std::string, int64_t> first_of_family_;
};

}  // namespace fulmen::driver
