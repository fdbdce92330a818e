#pragma once

#include <atomic>
#include <unordered_map>
#include <unordered_set>

#include "ir/op.h"

namespace fulmen {

using ValueSet = std::unordered_set<Value>;
template <class T>
using ValueMap = std::unordered_map<Value, T>;

// A straight-line program in SSA form.
struct Trace {
  std::string name = "computation";
  std::string provenance;  // The pass that made it.
  Values inputs;
  std::vector<OpRef> ops;
  Values outputs;

  // Shared by all traces derived from one, so that a value keeps its name from stage to stage.
  std::shared_ptr<std::atomic<int>> next_name = std::make_shared<std::atomic<int>>(0);

  std::shared_ptr<const Attachment> attachment;  // What the pass that made it reports besides.

  // The same signature, with no ops.
  Trace without_ops() const { return {name, {}, inputs, {}, outputs, next_name}; }
};

// The top-level op that gives each value.
ValueMap<const Op*> producers(const Trace& trace);

// Those in the types and arguments of an op and its body, or of a trace's ops, by index.
std::vector<Expr> symbols_in(const Op& op);
std::vector<Expr> symbols_in(const Trace& trace);

// Those of a trace that are not a size or a stride of an input. The printed function takes them by keyword.
std::vector<Expr> keyword_symbols(const Trace& trace);

// Throws InternalError unless every value is defined once, before its use, with the type that its rule gives.
void verify(const Trace& trace);

// The trace as a Python function, with bodies as nested comments.
std::string print(const Trace& trace);
std::string print(const Op& op);
std::string print(const Arg& arg);

}  // namespace fulmen
