#pragma once

#include <functional>
#include <memory>
#include <string>

#include "ir/type.h"

namespace fulmen {

// A tensor in a trace. Copies refer to the same value, and passes share the values that they leave alone.
class Value {
 public:
  Value() = default;
  Value(std::string name, TensorType type)
      : data_(std::make_shared<const Data>(Data{std::move(name), std::move(type)})) {}

  const std::string& name() const { return data_->name; }
  const TensorType& type() const { return data_->type; }
  DType dtype() const { return type().dtype; }
  Device device() const { return type().device; }
  const Shape& sizes() const { return type().sizes; }
  const Shape& strides() const { return type().strides; }
  const Expr& size(int dim) const { return sizes()[dim < 0 ? dim + rank() : dim]; }
  int rank() const { return type().rank(); }
  Expr numel() const { return type().numel(); }

  explicit operator bool() const { return data_ != nullptr; }
  bool operator==(const Value&) const = default;
  size_t hash() const { return std::hash<const void*>()(data_.get()); }

 private:
  struct Data {
    std::string name;
    TensorType type;
  };
  std::shared_ptr<const Data> data_;
};

using Values = std::vector<Value>;

}  // namespace fulmen

template <>
struct std::hash<fulmen::Value> {
  size_t operator()(const fulmen::Value& value) const { return value.hash(); }
};
