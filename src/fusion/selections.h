#pragma once

#include "kernels/template.h"

namespace fulmen::fusion {

// The attachment of a trace whose pass chose among templates.
struct Selections : Attachment {
  std::vector<kernels::Selection> all;
};

// Runs such a pass with options that record what it chooses.
template <class Pass>
Trace with_selections(kernels::Options options, const Pass& pass) {
  auto selections = std::make_shared<Selections>();
  options.record = &selections->all;
  Trace trace = pass(options);
  trace.attachment = std::move(selections);
  return trace;
}

}  // namespace fulmen::fusion
