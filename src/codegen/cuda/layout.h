#pragma once

#include "codegen/size_class.h"
#include "loops/schedule.h"

namespace fulmen::codegen {

// How a program's loops are shared among the threads of a GPU.
struct CudaLayout {
  loops::Schedule schedule;
  bool threads_along_rows = false;  // Whether neighbouring threads differ in `j` rather than in `i`.
  int64_t row_threads = 1;          // Threads that share a row.
  int64_t block_rows = 1;           // Rows, or vectors of rows, that a block works on at once.
  bool shares_folds = false;        // Whether those are rows of one fold, whose totals the block then combines.
  int64_t repeats = 1;              // How many times a block takes such rows.
  int64_t steps = 1;                // Turns that a thread takes in a loop over the row.
  int64_t whole_steps = 0;          // Of a symbolic row, the first turns, in which every thread has elements.
  bool is_unrolled = false;         // Whether those are few enough to keep values in registers between stages.
  Expr blocks = 1;
  int64_t resident_blocks = 0;  // For ptxas to aim at on each multiprocessor. With 0 that is left to it.

  int64_t threads() const { return row_threads * block_rows; }
};

// Has a scan with few columns treat them as rows, each of which many threads can share.
void spread_scan(loops::Program& program, SizeClass& sizes);

CudaLayout lay_out(const loops::Program& program, SizeClass& sizes);

// For loops inside a hand-written kernel, whose blocks have this many threads.
CudaLayout lay_out_embedded(const loops::Program& program, loops::Schedule schedule, int64_t threads);

}  // namespace fulmen::codegen
