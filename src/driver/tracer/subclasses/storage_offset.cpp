#include "driver/tracer/subclasses/storage_offset.h"

#include "ops/prims.h"
#include "torch/bridge.h"
#include "torch/numbers/program_numbers.h"

namespace fulmen::driver {

nb::object storage_offset(Segmenter& segmenter, nb::handle proxy) {
  if (segmenter.is_transforming()) return {};
  // It settles whether the reshapes on the way are views.
  segmenter.call(torch::bridge().read_strides, nb::make_tuple(proxy), nb::dict());
  Expr offset = 0;
  for (const OpRef& view : segmenter.aliases().path(segmenter.value_of(proxy))) {
    if (!view->is(Family::kView)) return {};
    offset = offset + prims::view_offset(*view);
  }
  nb::object from_root = offset.is_constant() ? nb::int_(offset.value()) : torch::to_program(offset);
  Value root = segmenter.root_of(proxy);
  if (segmenter.stage().find_input(root) == nullptr) return from_root;
  nb::handle stand_in = segmenter.proxies().stand_in_of(root);
  if (!stand_in.is_valid()) return {};
  nb::object place = segmenter.reentry.query(torch::bridge().subclasses.attr("place_in_storage"),
                                             nb::make_tuple(segmenter.proxies().real_behind(stand_in)));
  return segmenter.reentry.item(place, nb::str("offset")) + from_root;
}

}  // namespace fulmen::driver
