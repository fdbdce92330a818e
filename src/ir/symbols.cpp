#include <algorithm>
#include <map>

#include "ir/trace.h"

namespace fulmen {
namespace {

using Symbols = std::map<int, Expr>;

void add_symbols(Symbols& symbols, const Op& op) {
  auto add = [&](const Expr& expr) {
    for (const Expr& symbol : symbols_in(expr)) symbols.emplace(symbol_index(symbol), symbol);
    return expr;
  };
  op.args.with_numbers(add);
  for (const Values& values : {op.args.tensors(), op.results}) {
    for (const Value& value : values) {
      for (const Shape* exprs : {&value.sizes(), &value.strides()}) std::ranges::for_each(*exprs, add);
    }
  }
  for (const OpRef& inner : op.body) add_symbols(symbols, *inner);
}

std::vector<Expr> in_order(const Symbols& symbols) {
  std::vector<Expr> ordered;
  for (const auto& [index, symbol] : symbols) ordered.push_back(symbol);
  return ordered;
}

}  // namespace

std::vector<Expr> symbols_in(const Op& op) {
  Symbols symbols;
  add_symbols(symbols, op);
  return in_order(symbols);
}

std::vector<Expr> symbols_in(const Trace& trace) {
  Symbols symbols;
  for (const OpRef& op : trace.ops) add_symbols(symbols, *op);
  return in_order(symbols);
}

std::vector<Expr> keyword_symbols(const Trace& trace) {
  std::vector<Expr> symbols = symbols_in(trace);
  for (const Value& input : trace.inputs) {
    for (const Shape* exprs : {&input.sizes(), &input.strides()}) {
      for (const Expr& expr : *exprs) std::erase(symbols, expr);
    }
  }
  return symbols;
}

}  // namespace fulmen
