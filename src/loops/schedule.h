#pragma once

#include "loops/program.h"

namespace fulmen::loops {

// How an index changes from one lane to the next.
enum class Access : uint8_t { kUniform, kContiguous, kStrided, kScattered };

// Where and how often an instruction runs.
struct Placement {
  Expr index;  // With the vectorised axis counting whole vectors, and `l` the lane.
  Access access = Access::kUniform;
  Expr base;           // `index` at lane 0, unless it is scattered.
  int64_t stride = 0;  // Likewise, its step from lane to lane.

  int stage = 0;          // How many reductions, one after another, it waits for.
  bool in_loop = false;   // Runs for each `j`.
  bool by_lane = false;   // Differs between lanes.
  bool is_saved = false;  // Kept in an array, since a later section needs it.
};

// Straight-line code. A kReduce in it stands for the accumulation of one element.
struct Section {
  std::vector<int> instructions;
  std::vector<int> restored;  // Taken from the arrays of earlier sections.
};

// What runs once for a row, then a loop over the row whose reductions the next stage can use.
struct Stage {
  Section once;
  Section loop;
};

struct Vectorization {
  bool along_rows = false;  // Whether the lanes run along `j` rather than `i`.
  int64_t lanes = 1;
  bool cuts_vectors = false;    // Whether a vector is worked on in parts, within which symbolic tests have one answer.
  bool goes_in_strips = false;  // Whether the first vector of every run comes before the second of any.
};

// A program arranged into loops over vectors. How those are shared among threads is up to the back end.
struct Schedule : Vectorization {
  Expr kept = 0;           // The extent of `i`,
  Expr reduced = 0;        // and of `j`. Where the lanes do not divide an axis or a run, its last vector is short.
  Expr remaining = 0;      // Elements from the current vector's first to the end of its axis or run.
  std::vector<Expr> cuts;  // The lanes at which a new part may start. `first` is where the current one does.
  bool needs_wide_indices = false;  // For the back end to set.
  std::vector<Placement> placements;
  std::vector<Stage> stages;
};

// The time that an instruction takes, in additions.
int work_of(const Instruction& instruction);

// Whether each instruction has an effect, or is needed by one that has.
std::vector<bool> live_instructions(const Program& program);

// Fills in all but the stages, which is enough to compare vectorisations.
Schedule vectorize(const Program& program, Vectorization vectorization);

// Whether the lanes of a vector take the same turns in every loop, without which it cannot be used.
bool keeps_lanes_together(const Program& program, const Schedule& schedule);

// A value that an earlier loop over the row computed is saved if computing it again would take `min_saved_work`
// operations or more, loads included.
void plan_stages(const Program& program, Schedule& schedule, int min_saved_work);

inline constexpr int kSaveNothing = 1 << 30;

}  // namespace fulmen::loops
