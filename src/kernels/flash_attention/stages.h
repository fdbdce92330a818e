#pragma once

#include "kernels/template.h"
#include "ops/attention.h"

// Flash attention runs as several kernels, its stages. Each is an op with keyword arguments, so that those which depend
// only on the mask run once for all layers. Their one positional argument is a `TileGrid`.
namespace fulmen::kernels::flash {

inline constexpr std::string_view kName = "flash_attention";
inline constexpr int64_t kTileSide = 128;
inline constexpr int64_t kPanelSide = 64;
inline constexpr int64_t kVectorFeatures = 8;

// The scores of one attention, and how a pass divides them. See cuda_tiles.inc.
struct TileGrid {
  Expr batches, heads, key_heads, queries, keys;
  Expr mask_batches, mask_heads;  // 1 where the mask is the same for all.
  bool is_by_keys = false;
  int64_t parts = 1;

  static TileGrid of(const ops::Attention& attention);
  static TileGrid of(const Arg& argument);
  Arg argument() const;
  TileGrid by_queries() const;

  void fields(Fields& f) { f(batches, heads, key_heads, queries, keys, mask_batches, mask_heads, is_by_keys, parts); }

  Expr query_tiles() const { return divide_up(queries, kTileSide); }
  Expr key_tiles() const { return divide_up(keys, kTileSide); }
  Expr mask_tiles() const { return mask_batches * mask_heads * query_tiles() * key_tiles(); }
  Expr tiles_of_heads() const { return batches * heads * query_tiles() * key_tiles(); }
  Expr tasks() const { return batches * (is_by_keys ? key_heads * key_tiles() : heads * query_tiles()) * parts; }
};

// Whether the portable backward pass then needs no sums for the queries.
bool has_one_block_of_keys(const ops::Attention& attention);

// How many panels of 64 features the backward pass pads a head to.
int64_t panels_of(const Expr& features, const Expr& value_features);

extern const OpInfo kBlindQueries;   // Which queries see no key.
extern const OpInfo kClassifyTiles;  // The kind of each tile, and perhaps the bits of the partial ones.
extern const OpInfo kOrderTasks;     // The order in which blocks take their tasks.
extern const OpInfo kNonfiniteKeys;  // Which tiles of keys cannot be skipped.
extern const OpInfo kPackKept;       // The bits of dropout's mask.
extern const OpInfo kForward;        // The output, and perhaps the log-sum-exp.
extern const OpInfo kPrepare;        // Statistics of the queries, cleared sums, and which tiles cannot be skipped.
extern const OpInfo kBackward;  // The gradients of keys and values. It adds to the sums, which only the next reads.
extern const OpInfo kQueryGradients;  // From those sums.
extern const OpInfo kPortableForward;
extern const OpInfo kPortableBackward;  // It gives the queries' gradients too, unless it is given sums to add them to.

inline bool is_stage(const Op& op) { return op.info->module == "prims" && op.info->name.starts_with("flash_"); }

// Those of a stage, if nothing is masked.
Expr multiplications(const Op& stage);

// Replaces each attention op that the template wins by its stages.
Trace open_into_stages(const Trace& trace, const Options& options);

// The kernel of the site's op, which is a stage.
Launch stage_launch(const Site& site);

}  // namespace fulmen::kernels::flash
