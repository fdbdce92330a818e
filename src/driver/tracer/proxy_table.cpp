#include "driver/tracer/proxy_table.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "torch/bridge.h"
#include "torch/tensor.h"

namespace fulmen::driver {
namespace {

// Names that printed traces use for other things.
bool is_reserved(const std::string& name) {
  auto is_numbered = [&](std::string_view prefix) {
    return name.starts_with(prefix) && name.size() > prefix.size() &&
           name.find_first_not_of("0123456789", prefix.size()) == std::string::npos;
  };
  constexpr std::array kGlobals = {"torch", "ltorch", "prims", "float", "complex", "_"};
  return std::ranges::count(kGlobals, name) != 0 ||
         std::ranges::any_of(std::array{"t", "s", "grad_output", "cpu_fusion", "cuda_fusion"}, is_numbered);
}

}  // namespace

std::optional<std::string> obstacle_of(nb::handle tensor) {
  try {
    if (nb::object obstacle = torch::bridge().tensor_obstacle(tensor); !obstacle.is_none())
      return torch::text_of(obstacle);
    torch::type_of(tensor);
    return std::nullopt;
  } catch (const Unsupported& error) {
    return error.what();
  }
}

void ProxyTable::add(nb::handle proxy, size_t depth) {
  positions_[proxy.ptr()] = entries_.size();
  entries_.push_back({.proxy = proxy, .depth = depth, .number = added_count_++});
}

std::vector<ProxyTable::Entry> ProxyTable::remove_if(const std::function<bool(const Entry&)>& condition) {
  std::vector<Entry> removed;
  size_t kept = 0;
  for (const Entry& entry : entries_) {
    if (condition(entry)) {
      positions_.erase(entry.proxy.ptr());
      removed.push_back(entry);
      continue;
    }
    if (!removed.empty()) positions_[entry.proxy.ptr()] = kept;
    entries_[kept++] = entry;
  }
  entries_.resize(kept);
  return removed;
}

ProxyTable::Entry& ProxyTable::at(nb::handle proxy) {
  auto found = positions_.find(proxy.ptr());
  if (found == positions_.end()) throw Unsupported("a tensor escapes from a function transform");
  return entries_[found->second];
}

void ProxyTable::make_stand_in(nb::handle proxy, const Value& value, nb::handle tensor, Slot slot) {
  stand_ins_[tensor.ptr()] = stand_in_values_[value] = proxy;
  at(proxy) = {.proxy = proxy, .real = tensor, .slot = slot};
}

nb::handle ProxyTable::stand_in_for(nb::handle tensor) const {
  auto found = stand_ins_.find(tensor.ptr());
  return found == stand_ins_.end() ? nb::handle() : found->second;
}

nb::handle ProxyTable::stand_in_of(const Value& value) const {
  auto found = stand_in_values_.find(value);
  return found == stand_in_values_.end() ? nb::handle() : found->second;
}

std::string ProxyTable::unique_name(const std::string& name) {
  std::string unique = identifier(name);
  for (int suffix = 1; is_reserved(unique) || !names_.insert(unique).second; ++suffix) {
    unique = cat(identifier(name), "_", suffix);
  }
  return unique;
}

}  // namespace fulmen::driver
