#pragma once

#include <functional>

#include "ir/trace.h"
#include "torch/python.h"

namespace fulmen::driver {

class Segmenter;

// The stretches of the trace that function transforms will replace once they are complete, or that will be taken out of
// it as the *subgraph* of a branch or a loop.
class TransformRegions {
 public:
  static constexpr const char* kNeedsRealTensors = "an operation inside a function transform needs real tensors";
  static constexpr const char* kLeftByException = "it catches an exception that left a function transform";

  enum class Kind : uint8_t { kReverse, kForward, kMapped, kSubgraph };

  explicit TransformRegions(Segmenter& segmenter) : segmenter_(segmenter) {}

  size_t depth() const { return open_.size(); }
  size_t open(Kind kind, const std::function<Values()>& make_arguments);  // Gives its depth.
  Trace function_at(size_t depth) const;
  void close(const std::vector<OpRef>& replacement);  // Proxies that this leaves wrong can no longer be used.

  ValueSet written_roots(const std::vector<OpRef>& ops) const;
  bool follows_arguments(const Values& values, bool only_mapped) const;

  bool can_open_subgraph();
  void inline_subgraphs();        // Gives up this tracing for one that opens none.
  bool has_side_effects() const;  // Of the program, since the innermost region was opened.

  // A subgraph cannot read an index, so there a tensor with no dimensions selects a copy, where eager's is a view.
  // `indexing_forms` maps the calls that index to functions which do so. The result is null if none is recorded.
  nb::dict indexing_forms;
  nb::object record_indexing(nb::handle function, nb::handle args);
  void before_write(const Value& root);

  // Has `make_call` cut the trace, with the regions set aside meanwhile.
  nb::object call_outside(const std::vector<nb::object>& operands, bool only_reads, bool is_random,
                          const std::function<nb::object()>& make_call);

 private:
  struct Region {
    Kind kind;
    size_t start = 0;  // Of the ops that make its arguments, which are views.
    size_t body = 0;   // Of the function's own.
    Values arguments;
    size_t effect_count = 0;
  };

  std::vector<OpRef> ops_from(size_t start) const;
  bool is_in_subgraph() const;
  void reopen(std::vector<Region> regions, const std::vector<OpRef>& ops);

  Segmenter& segmenter_;
  std::vector<Region> open_;  // Outermost first.
  ValueMap<Value> indexed_;   // The root behind each copy that stands for a view.
};

}  // namespace fulmen::driver
