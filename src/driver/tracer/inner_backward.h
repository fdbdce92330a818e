#pragma once

#include <optional>

#include "ir/trace.h"
#include "torch/python.h"

namespace fulmen::driver {

class Segmenter;

// A backward pass that the program runs itself. `fulmen._capture.backward` documents each question by its name.
class InnerBackward {
 public:
  explicit InnerBackward(Segmenter& segmenter) : segmenter_(segmenter) {}

  bool is_leaf(nb::handle proxy);
  nb::object tensors_requiring_grad();
  nb::object find_history(nb::handle roots, nb::handle cotangents, nb::handle targets);
  nb::object record_gradients(nb::handle args);
  nb::object record_graph(nb::handle roots, nb::handle cotangents, nb::handle targets, bool allows_unused);

 private:
  Values follow_into_earlier_segments(const Values& sources, const ValueMap<nb::handle>& proxies);
  Values append_gradients(const Values& roots, const Values& cotangents, const Values& targets,
                          const ValueMap<Value>& earlier, bool keeps_graph);

  Segmenter& segmenter_;
  size_t history_stage_ = 0;     // Of the last `find_history`,
  Values direct_sources_;        // what it reached in its own segment,
  std::optional<Trace> prefix_;  // and what it went on through in earlier ones.
};

// Detaches the roots whose history such a pass has freed, and gives their positions. They need no backward of their
// own, which would keep all the activations.
std::vector<size_t> detach_spent(Trace& acquired, Values& roots, const ValueSet& requiring_grad);

}  // namespace fulmen::driver
