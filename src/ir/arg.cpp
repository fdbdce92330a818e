#include "ir/arg.h"

#include <bit>

#include "ir/subtrace.h"

namespace fulmen {
namespace {

const Arg kNone;

size_t mix(size_t seed, size_t value) { return (seed ^ value) * 0x100000001b3 + (seed >> 29); }

void collect_tensors(const Arg& arg, Values& found) {
  if (arg.is_tensor()) found.push_back(arg.tensor());
  for (const Arg& item : arg.children()) collect_tensors(item, found);
}

template <class Change>
void change_leaves(Arg& arg, const Change& change) {
  if (!arg.is<Arg::List>() && !arg.is<Subtrace>()) return change(arg);
  Arg::List items = arg.children();
  for (Arg& item : items) change_leaves(item, change);
  if (arg.is<Subtrace>()) {
    arg = Subtrace{arg.as<Subtrace>().function, std::move(items)};
  } else {
    arg = std::move(items);
  }
}

template <class Change>
Args with_changed_leaves(Args args, const Change& change) {
  for (Arg& arg : args.positional) change_leaves(arg, change);
  for (auto& [name, arg] : args.keywords) change_leaves(arg, change);
  return args;
}

}  // namespace

bool Subtrace::operator==(const Subtrace& other) const {
  return function->source == other.function->source && captures == other.captures;
}

Arg::Arg(const Values& items) : data_(List(items.begin(), items.end())) {}
Arg::Arg(const Shape& items) : data_(List(items.begin(), items.end())) {}
Arg::Arg(const Dims& items) : data_(List(items.begin(), items.end())) {}

int64_t Arg::integer() const { return is<bool>() ? static_cast<int64_t>(as<bool>()) : as<Expr>().value(); }

double Arg::number() const {
  if (is<SymbolicFloat>()) return std::bit_cast<double>(as<SymbolicFloat>().bits.value());
  return is<double>() ? as<double>() : static_cast<double>(integer());
}

Values Arg::tensors() const {
  Values values;
  for (const Arg& item : as<List>()) values.push_back(item.tensor_or_none());
  return values;
}

Shape Arg::shape() const {
  Shape sizes;
  for (const Arg& item : as<List>()) sizes.push_back(item.as<Expr>());
  return sizes;
}

Dims Arg::dims() const {
  Dims dims;
  for (const Arg& item : as<List>()) dims.push_back(static_cast<int>(item.integer()));
  return dims;
}

const Arg::List& Arg::children() const {
  static const List none;
  return is<List>() ? as<List>() : is<Subtrace>() ? as<Subtrace>().captures : none;
}

bool Arg::operator==(const Arg& other) const {
  if (data_.index() != other.data_.index()) return false;
  return std::visit(
      [&]<class T>(const T& mine) {
        const T& theirs = other.as<T>();
        if constexpr (std::is_same_v<T, double>) {
          return std::bit_cast<uint64_t>(mine) == std::bit_cast<uint64_t>(theirs);
        } else if constexpr (std::is_same_v<T, Foreign>) {
          return mine.object == theirs.object;
        } else {
          return mine == theirs;
        }
      },
      data_);
}

size_t Arg::hash() const {
  if (is_tensor()) return tensor().hash();
  if (is<Expr>()) return as<Expr>().hash();
  if (is<SymbolicFloat>()) return as<SymbolicFloat>().bits.hash();
  if (is<double>()) return std::bit_cast<uint64_t>(as<double>());
  size_t seed = is<Subtrace>() ? std::hash<std::string>()(as<Subtrace>().function->source) : data_.index();
  for (const Arg& item : children()) seed = mix(seed, item.hash());
  return seed;
}

const Arg& Args::operator[](size_t position) const {
  return position < positional.size() ? positional[position] : kNone;
}

const Arg& Args::keyword(std::string_view name) const {
  for (const auto& [key, arg] : keywords) {
    if (key == name) return arg;
  }
  return kNone;
}

Arg Args::get(size_t position, const Arg& fallback) const {
  return (*this)[position].is_none() ? fallback : positional[position];
}

Values Args::tensors() const {
  Values found;
  for (const Arg& arg : positional) collect_tensors(arg, found);
  for (const auto& [name, arg] : keywords) collect_tensors(arg, found);
  return found;
}

Args Args::with_tensors(const std::function<Value(const Value&)>& replace) const {
  return with_changed_leaves(*this, [&](Arg& arg) {
    if (arg.is_tensor()) arg = replace(arg.tensor());
  });
}

Args Args::with_numbers(const std::function<Expr(const Expr&)>& replace) const {
  return with_changed_leaves(*this, [&](Arg& arg) {
    if (!arg.is_symbolic()) return;
    Expr expr = replace(arg.is_float() ? arg.as<SymbolicFloat>().bits : arg.as<Expr>());
    if (!arg.is_float()) {
      arg = expr;
    } else {
      arg = expr.is_constant() ? Arg(std::bit_cast<double>(expr.value())) : Arg(SymbolicFloat{expr});
    }
  });
}

size_t Args::hash() const {
  size_t seed = 0;
  for (const Arg& arg : positional) seed = mix(seed, arg.hash());
  for (const auto& [name, arg] : keywords) seed = mix(seed, arg.hash());
  return seed;
}

}  // namespace fulmen
