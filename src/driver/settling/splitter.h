#pragma once

#include "driver/settling/misses.h"
#include "driver/tracer/segmenter.h"

namespace fulmen::driver {

// Ends a piece before an instruction whose guard keeps failing. That then runs for real and needs no guard, and all
// paths share the pieces that follow.
class Splitter final : public interpreter::Overseer {
 public:
  Splitter(Call& call, const Options& options, Misses& misses, Segmenter& segmenter);

  // What it has refused.
  struct Split {
    size_t depth = 0;  // Of the frame to stop in. The outermost has 1.
    std::string cause;
    bool is_noted = false;
    bool gives_ragged = false;
  };
  std::optional<Split> split;

  // Whether the piece can be traced from its start. If not, the next call does that.
  bool can_start_again();

  void before_instruction(uint64_t site) override;
  void after_instruction() override;
  void before_cut() override;
  void before_guard(const std::function<std::string()>& path) override;
  void before_measuring(nb::handle sequence) override;
  bool computes_extreme(nb::handle pair, bool first_wins) override;

 private:
  using Sites = std::vector<interpreter::Site>;
  struct Decision {
    Sites sites;
    std::string line;
  };

  bool is_active() const { return settling_.may_split && !call_.is_recovering; }
  bool is_retracing() const { return segmenter_.stage().is_retracing(); }
  std::optional<Decision> suspect_decision() const;
  void note_arithmetic();
  void refuse_changing_pins();

  void respond(const Decision& decision);
  size_t bookkeeping_depth(const Sites& sites) const;
  void share_loops(const Sites& sites, size_t first);
  void refuse(const Sites& sites, size_t index, const std::string& cause, bool is_noted);
  void start_again();

  Call& call_;
  const Options& options_;
  Misses& misses_;
  Settling& settling_;
  Segmenter& segmenter_;
  std::optional<Decision> pending_;  // It was made where nothing may be thrown.
  size_t op_count_ = 0;              // When the last instruction ended, as is the next.
  size_t eliminated_count_ = 0;
  std::unordered_set<int> pinned_;
};

}  // namespace fulmen::driver
