#pragma once

#include <functional>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "ir/trace.h"
#include "torch/python.h"

namespace fulmen::driver {

// What keeps a real tensor from having a proxy, if anything does.
std::optional<std::string> obstacle_of(nb::handle tensor);

// The proxies that a tracing has handed out, and the slots in which their real tensors are found.
class ProxyTable {
 public:
  static constexpr Slot kUnrealized = ~Slot{0};

  struct Entry {
    nb::handle proxy;
    nb::handle real;  // For a stand-in.
    Slot slot = kUnrealized;
    bool is_requested = false;  // Its slot is filled by the current segment.
    size_t depth = 0;           // How many transforms' regions were open when it was made.
    size_t number = 0;          // Counts all proxies.

    bool is_realized() const { return slot != kUnrealized; }
  };

  void add(nb::handle proxy, size_t depth);
  std::vector<Entry> remove_if(const std::function<bool(const Entry&)>& condition);
  size_t added_count() const { return added_count_; }

  bool contains(nb::handle proxy) const { return positions_.contains(proxy.ptr()); }
  Entry& at(nb::handle proxy);

  // In order of creation, which a second tracing repeats.
  auto begin() { return entries_.begin(); }
  auto end() { return entries_.end(); }

  // A stand-in replaces a tensor from outside in every call of PyTorch.
  void make_stand_in(nb::handle proxy, const Value& value, nb::handle tensor, Slot slot);
  nb::handle stand_in_for(nb::handle tensor) const;  // These three give null if there is none.
  nb::handle stand_in_of(const Value& value) const;
  nb::handle real_behind(nb::handle proxy) const { return entries_[positions_.at(proxy.ptr())].real; }

  // An identifier like `name`, for a stand-in's value.
  std::string unique_name(const std::string& name);

 private:
  std::vector<Entry> entries_;
  std::unordered_map<PyObject*, size_t> positions_;
  std::unordered_map<PyObject*, nb::handle> stand_ins_;
  ValueMap<nb::handle> stand_in_values_;
  std::unordered_set<std::string> names_;
  size_t added_count_ = 0;
};

}  // namespace fulmen::driver
