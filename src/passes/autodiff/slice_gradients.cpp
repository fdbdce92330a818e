#include "passes/autodiff/slice_gradients.h"

#include <algorithm>
#include <utility>

#include "ops/tensor.h"
#include "symbolic/assumptions.h"

namespace fulmen {
namespace {

int sliced_dim(const Op& slice) { return static_cast<int>(slice.args[1].integer()); }
const Expr& slice_start(const Op& slice) { return slice.args[2].as<Expr>(); }
const Expr& slice_length(const Op& slice) { return slice.args[3].as<Expr>(); }

}  // namespace

// Sizes that were tied after they had been recorded may be written differently.
bool SliceGradients::can_hold(const Op& slice, const Value& gradient) {
  Shape sizes = slice.args[0].tensor().sizes();
  sizes[sliced_dim(slice)] = slice_length(slice);
  return slice.args[4].as<Expr>() == 1 && gradient.sizes() == sizes;
}

bool SliceGradients::is_apart_from(const Op& slice) const {
  const Expr& start = slice_start(slice);
  Expr end = start + slice_length(slice);
  return start == end || std::ranges::all_of(pieces_, [&](const Piece& piece) {
           return sliced_dim(slice) == dim_ && (known_at_most(end, piece.start) || known_at_most(piece.end, start));
         });
}

void SliceGradients::add(const Op& slice, const Value& gradient) {
  line_ = slice.line;
  if (!has_elements()) lone_ = {Arg(), gradient, slice.args[1], slice.args[2], 1};
  if (slice_length(slice) == 0) return;
  dim_ = sliced_dim(slice);
  const Expr& start = slice_start(slice);
  auto next = std::ranges::find_if(pieces_, [&](const Piece& piece) { return !known_at_most(piece.end, start); });
  pieces_.insert(next, {start, start + slice_length(slice), gradient});
}

Value SliceGradients::join(Builder& b, const Value& whole) const {
  SourceLine line = std::exchange(b.line, line_);
  Values parts;
  Expr position = 0;
  auto pad_to = [&](const Expr& end) {
    Shape sizes = whole.sizes();
    sizes[dim_] = end - position;
    if (end != position) parts.push_back(ops::full(b, sizes, 0, whole.dtype(), whole.device()));
  };
  Value sum;
  if (pieces_.size() > 1) {
    for (const Piece& piece : pieces_) {
      pad_to(piece.start);
      parts.push_back(piece.gradient);
      position = piece.end;
    }
    pad_to(whole.size(dim_));
    sum = b.emit_one(prims::kCat, {parts, dim_});
  } else {
    Args args = lone_;
    args.positional[0] = ops::full_like(b, whole, 0);
    sum = b.emit_one(prims::kUpdateSlice, std::move(args));
  }
  b.line = line;
  return sum;
}

}  // namespace fulmen
