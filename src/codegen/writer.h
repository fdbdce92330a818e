#pragma once

#include <set>
#include <unordered_map>

#include "codegen/indented_text.h"
#include "codegen/indices.h"
#include "loops/schedule.h"

namespace fulmen::codegen {

// The indices and extents that a kernel computes with.
std::vector<Expr> indices_of(const loops::Program& program, const loops::Schedule& schedule);

// Writes the straight-line parts of a kernel. A back end supplies the loops around them and the memory accesses.
//
// A section becomes the instructions that all lanes share, followed by one loop over the lanes for the rest.
// A scan along the lanes ends that loop, and starts another *phase*.
//
// Instruction 7 has its value in `v7`, and an array or accumulator, if it needs one, in `a7`. It waits for a later
// phase in `w7`, and the running total of a scan is `r7`. Buffer 2 is `b2`.
class Writer : protected IndentedText {
 public:
  Writer(const loops::Program& program, const loops::Schedule& schedule)
      : program_(program), schedule_(schedule), indices_(schedule.needs_wide_indices) {}
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  virtual ~Writer() = default;

 protected:
  void write_section(const loops::Section& section);

  // Declares the arrays of the values that a section saves. A loop over the row takes `steps` vectors for each.
  void declare_saved(const loops::Section& section, int64_t steps);

  std::vector<int> of_kind(const loops::Section& section, loops::Instruction::Kind kind) const;
  std::vector<int> folds() const;

  // Declares the running totals of a row's scans, and starts those of one loop afresh.
  void declare_scans();
  void start_scans(const loops::Section& loop);

  // The current lane's place in an array that covers a row, in which `k` counts vectors.
  std::string row_slot(int id) const;

  // An access to one element, with no regard for neighbours or masks.
  std::string element(int id) const;

  // Whether the phase being written computes this instruction itself.
  bool is_computed_here(int id) const;

  std::string_view index_type() const { return indices_.type(); }
  std::string index_text(const Expr& index) const { return indices_.text(index); }

  // Opens the loop over the rows that the variable `task` folds, or over every `step`th of them.
  void open_folded_rows(std::string_view first = "0", int64_t step = 1);

  // Puts `head`, which opens the function, and the definitions of its numbers before what has been written.
  void finish(const std::string& head, const std::function<std::string(int)>& passed);

  const loops::Instruction& instruction(int id) const { return program_.instructions[id]; }
  const loops::Placement& placement(int id) const { return schedule_.placements[id]; }

  virtual void open_lanes() = 0;

  // Called on either side of the loop over the lanes, for each instruction in it.
  virtual void before_lanes(int id) = 0;
  virtual void after_lanes(int id) = 0;

  // Replaces the elements in `w<id>` with their scan, and advances the running total.
  virtual void scan_lanes(int id) = 0;

  virtual std::string_view total_type(int id) const;
  virtual std::string compute(int id) const;
  virtual std::string load(int id) const = 0;
  virtual void write_store(int id, const std::string& value) = 0;
  virtual void write_accumulation(int id, const std::string& value) = 0;
  virtual void write_fault(int id, const std::string& condition) = 0;

  const loops::Program& program_;
  const loops::Schedule& schedule_;
  mutable Indices indices_;  // Notes the numbers that printed indices mention.

 private:
  bool runs_by_lane(int id) const;
  bool scans_lanes(int id) const;
  std::string_view variable_type(int id) const;
  void write_phase(const std::vector<int>& by_lane);
  std::string saved_slot(int id) const;
  std::string expression(int id);
  void write_instruction(int id);

  const loops::Section* section_ = nullptr;
  std::unordered_map<int, int> phases_;  // Of the section's instructions that run by lane.
  std::set<int> waiting_;                // Those of them that a later phase needs.
  int phase_ = 0;
};

}  // namespace fulmen::codegen
