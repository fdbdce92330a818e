#include "ir/subtrace.h"
#include "ir/trace.h"

namespace fulmen {
namespace {

std::string names(const Values& values) {
  return join(values, ", ", [](const Value& value) { return value.name(); });
}

std::string annotation(const Value& value) { return cat(value.name(), ": \"", value.type(), "\""); }

std::string targets(const Op& op) {
  if (op.result_positions.empty()) return names(op.results);
  std::vector<std::string> slots(op.result_positions.back() + 1, "_");
  for (size_t i = 0; i < op.results.size(); ++i) slots[op.result_positions[i]] = op.results[i].name();
  return join(slots) + ", *_";
}

void print_with_body(std::string& text, const Op& op, const std::string& margin) {
  text += cat(margin, print(op), '\n');
  std::string inner = margin.find('#') == std::string::npos ? margin + "  # " : margin + "  ";
  for (const OpRef& child : op.body) print_with_body(text, *child, inner);
}

// A symbol that no input's size or stride gives is a keyword parameter.
std::string header(const Trace& trace) {
  std::vector<Expr> wanted = symbols_in(trace);
  std::string lines;
  for (const Value& input : trace.inputs) lines += cat("  # ", annotation(input), '\n');
  for (const Value& input : trace.inputs) {
    for (const auto& [exprs, method] : {std::pair(&input.sizes(), "size"), std::pair(&input.strides(), "stride")}) {
      for (size_t dim = 0; dim < exprs->size(); ++dim) {
        const Expr& expr = (*exprs)[dim];
        if (std::erase(wanted, expr) > 0) lines += cat("  ", expr, " = ", input.name(), ".", method, "(", dim, ")\n");
      }
    }
  }
  std::string parameters = names(trace.inputs);
  if (!wanted.empty()) parameters += parameters.empty() ? "*" : ", *";
  for (const Expr& symbol : wanted) parameters += cat(", ", symbol);
  return cat("def ", trace.name, "(", parameters, "):\n", lines);
}

struct ArgPrinter {
  std::string operator()(std::monostate /*none*/) const { return "None"; }
  std::string operator()(bool value) const { return value ? "True" : "False"; }
  std::string operator()(const Expr& value) const { return cat(value); }
  std::string operator()(double value) const { return python_float(value); }
  std::string operator()(const SymbolicFloat& value) const { return cat(value.bits); }
  std::string operator()(const std::string& value) const { return python_string(value); }
  std::string operator()(DType value) const { return cat("torch.", torch_name(value)); }
  std::string operator()(Device value) const { return cat("torch.device(\"", value, "\")"); }
  std::string operator()(const Value& value) const { return value.name(); }
  std::string operator()(const Foreign& value) const { return single_line(value.text); }
  std::string operator()(const Subtrace& value) const {
    std::string text = cat("[", value.function->source);
    for (const Arg& capture : value.captures) text += cat(", ", print(capture));
    return text + "]";
  }
  std::string operator()(const Arg::List& items) const {
    return cat("[", join(items, ", ", [](const Arg& item) { return print(item); }), "]");
  }
};

}  // namespace

std::string print(const Arg& arg) { return std::visit(ArgPrinter(), arg.variant()); }

std::string print(const Op& op) {
  std::vector<std::string> arguments;
  for (const Arg& arg : op.args.positional) arguments.push_back(print(arg));
  if (op.info->calls_first_argument) arguments.erase(arguments.begin());
  for (const auto& [name, arg] : op.args.keywords) arguments.push_back(cat(identifier(name), "=", print(arg)));
  for (const Expr& symbol : op.is(Family::kFusion) ? symbols_in(op) : Shape())
    arguments.push_back(cat(symbol, "=", symbol));
  std::string callee = op.label.empty() ? cat(op.info->module, ".", op.info->name) : op.label;
  std::string call = cat(callee, "(", join(arguments), ")");
  if (op.results.empty()) return call;
  return cat(targets(op), " = ", call, "  # ", join(op.results, ", ", annotation));
}

std::string print(const Trace& trace) {
  std::string text = trace.provenance.empty() ? "" : cat("# Constructed by ", single_line(trace.provenance), '\n');
  text += cat("import torch\nimport fulmen.torch as ltorch\nfrom fulmen.core import prims\n\n");
  text += header(trace);
  std::string last_place;
  for (const OpRef& op : trace.ops) {
    std::string place = op->line.file ? single_line(cat(op->line)) : last_place;
    if (place != last_place) text += cat("\n  # ", place, '\n');
    last_place = place;
    print_with_body(text, *op, "  ");
  }
  return cat(text, "  return (", names(trace.outputs), trace.outputs.size() == 1 ? ",)\n" : ")\n");
}

}  // namespace fulmen
