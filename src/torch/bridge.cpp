#include "torch/bridge.h"

#include <optional>

namespace fulmen::torch {
namespace {

nb::handle bridge_module;
std::optional<Bridge> connected;

}  // namespace

Import::Import(const char* name) : handle(nb::getattr(bridge_module, name).release()) {}

Bridge::Bridge() = default;

void connect_bridge(nb::handle module) {
  bridge_module = module.inc_ref();
  connected.emplace();
}

const Bridge& bridge() { return *connected; }

}  // namespace fulmen::torch
