#pragma once

#include <map>
#include <variant>

#include "kernels/launch.h"
#include "kernels/target.h"

// A template is a hand-written schedule with hooks that generated loops fill, or a way to call a library.
// Times are in microseconds.
namespace fulmen::kernels {

class Template;

// Every template, from `kernels/registry.cpp`.
const std::vector<const Template*>& registered_templates();

// What became of one candidate, or of a template that had none.
struct Verdict {
  std::string name, configuration;
  double time = 0;      // Less what it would have saved its neighbours.
  std::string refusal;  // Empty for a candidate.
};

// Who runs an op, for `fulmen.explain`.
struct Selection {
  OpRef op;
  std::vector<Verdict> verdicts;  // The winner comes first.
};

// What selection, and the passes that prepare for it, go by.
struct Options {
  std::function<bool(Device)> enabled = [](Device) { return true; };  // Whether kernels are generated for it.
  bool is_inference = false;
  bool is_deterministic = false;  // Whether results must have the same bits in every run.
  Target target;
  std::vector<const Template*> templates = registered_templates();  // Those that may compete.
  std::map<std::string, std::string, std::less<>> forced;  // Their names, each with a configuration or "" for any.
  std::vector<Selection>* record = nullptr;

  bool allows(std::string_view name) const;
};

// One way to run the op. The one with the least `time - saved` wins, and the earliest of equals.
struct Candidate {
  std::string configuration;  // A word without commas or colons, such as "128x192". May be empty.
  double time = 0;
  std::vector<size_t> absorbed;  // The other launches whose work it does,
  double saved = 0;              // and what they would take by themselves.

  // The one of them that it runs in place of, if not in that of the op. What needs its results then moves after it.
  std::optional<size_t> place;

  // Called only for the winner. A library gives a launch that still has an op, or has no function to keep it as it is.
  std::function<Launch()> build;
};

// An op that templates are asked about, and what is around it.
struct Site {
  const Trace& trace;
  const Graph& graph;
  const Launches& launches;  // Those that are already part of another are empty.
  size_t position;
  const ValueMap<size_t>& readers;  // How many launches read each stored tensor. The caller counts as one.
  const Target& target;
  bool is_inference;
  bool has_collectives = false;  // Whose kernels may hold some multiprocessors while this one runs.
  bool is_deterministic = false;
  bool is_forced = false;  // The template is to refuse only what it cannot do, and not what it does slowly.

  const Launch& launch() const { return launches[position]; }
  const Op& op() const { return *launch().op; }

  // The least that a generated kernel takes to move the op's tensors and do this much arithmetic.
  double kernel_time(double flops = 0) const;

  // The same for a call of PyTorch, which takes longer to start.
  double library_time(double flops = 0) const;

  // A kernel of `kernel_time` that also does the work of these other launches, and so saves starting them.
  Candidate absorbing(std::vector<size_t> positions, double flops = 0) const;
};

// Ends the sentence "It was not used because ...".
struct Refusal {
  std::string reason;
};

using Candidates = std::vector<Candidate>;
using Answer = std::variant<Refusal, Candidates>;

class Template {
 public:
  enum Kind : uint8_t {
    kKernel,
    // Wins only in steps so small that their time goes into launches. Such templates choose their neighbours first,
    // and the kernels left over are then bundled.
    kSmallStepKernel,
    // Where none of these has a candidate, PyTorch is one, with `Site::library_time()`.
    kLibrary,
  };

  Template(std::string_view name, Kind kind) : name(name), kind(kind) {}
  virtual ~Template() = default;

  // Whether the op is its business at all: a quick look at its kind and device.
  virtual bool handles(const Op& op) const = 0;

  // The configurations in which it can run the op, or why there are none.
  virtual Answer propose(const Site& site) const = 0;

  const std::string_view name;
  const Kind kind;
};

}  // namespace fulmen::kernels
