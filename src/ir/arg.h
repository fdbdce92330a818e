#pragma once

#include <concepts>
#include <string_view>
#include <variant>

#include "ir/value.h"

namespace fulmen {

// An argument that only PyTorch understands, such as a memory format or a generator.
struct Foreign {
  std::string text;  // As Python.
  std::shared_ptr<void> object;
};

// A Python float that changes from call to call. Its symbol holds the bits of the double.
struct SymbolicFloat {
  Expr bits;
  bool operator==(const SymbolicFloat&) const = default;
};

class Arg;
struct ScalarFunction;

// A function of single elements, with the tensors and symbolic numbers of the outer trace that it reads.
// Passes change only the captures, so the function is shared. See `ir/subtrace.h`.
struct Subtrace {
  std::shared_ptr<const ScalarFunction> function;
  std::vector<Arg> captures;
  bool operator==(const Subtrace& other) const;
};

// An argument of an op: a tensor, a Python constant, a function, or a list of those. The default is None.
class Arg {
 public:
  using List = std::vector<Arg>;
  using Variant = std::variant<std::monostate, bool, Expr, double, SymbolicFloat, std::string, DType, Device, Value,
                               List, Foreign, Subtrace>;

  // NOLINTBEGIN(google-explicit-constructor)
  Arg() = default;
  Arg(bool value) : data_(value) {}
  Arg(int value) : data_(Expr(value)) {}
  Arg(int64_t value) : data_(Expr(value)) {}
  Arg(Expr value) : data_(std::move(value)) {}
  Arg(double value) : data_(value) {}
  Arg(SymbolicFloat value) : data_(std::move(value)) {}
  Arg(const char* value) : data_(std::string(value)) {}
  Arg(std::string value) : data_(std::move(value)) {}
  Arg(DType value) : data_(value) {}
  Arg(Device value) : data_(value) {}
  Arg(const Value& value) : data_(value ? Variant(value) : Variant()) {}
  Arg(Foreign value) : data_(std::move(value)) {}
  Arg(Subtrace value) : data_(std::move(value)) {}
  Arg(List items) : data_(std::move(items)) {}
  Arg(const Values& items);
  Arg(const Shape& items);
  Arg(const Dims& items);
  // NOLINTEND(google-explicit-constructor)

  template <class T>
  bool is() const {
    return std::holds_alternative<T>(data_);
  }
  template <class T>
  const T& as() const {
    return std::get<T>(data_);
  }
  const Variant& variant() const { return data_; }

  bool is_none() const { return is<std::monostate>(); }
  bool is_tensor() const { return is<Value>(); }
  bool is_number() const { return is<bool>() || is<Expr>() || is_float(); }
  bool is_float() const { return is<double>() || is<SymbolicFloat>(); }
  bool is_symbolic() const { return is<SymbolicFloat>() || (is<Expr>() && !as<Expr>().is_constant()); }

  const Value& tensor() const { return as<Value>(); }
  Value tensor_or_none() const { return is_none() ? Value() : tensor(); }
  int64_t integer() const;  // Of a bool or an integer, which it pins.
  double number() const;    // Of any number, which it pins.
  Values tensors() const;   // None gives an empty Value.
  Shape shape() const;
  Dims dims() const;

  // The items of a list, or the captures of a function. Nothing else has any.
  const List& children() const;

  // Exact: 1, 1.0 and True differ, as do 0.0 and -0.0.
  bool operator==(const Arg& other) const;
  size_t hash() const;

 private:
  Variant data_;
};

// Arguments as PyTorch's dispatcher gives them: keyword-only ones by name, and trailing defaults left out.
struct Args {
  std::vector<Arg> positional;
  std::vector<std::pair<std::string, Arg>> keywords;

  Args() = default;
  Args(std::initializer_list<Arg> items) : positional(items) {}

  const Arg& operator[](size_t position) const;         // None if absent.
  const Arg& keyword(std::string_view name) const;      // None if absent.
  Arg get(size_t position, const Arg& fallback) const;  // `fallback` if absent or None.

  // Every tensor, in order, repeats included.
  Values tensors() const;
  Args with_tensors(const std::function<Value(const Value&)>& replace) const;

  // With every symbolic integer replaced, and the bits of every symbolic float.
  Args with_numbers(const std::function<Expr(const Expr&)>& replace) const;

  bool operator==(const Args&) const = default;
  size_t hash() const;
};

}  // namespace fulmen
