// A prologue as Python source, and its failures as sentences.
#include "interpreter/capture.h"
#include "interpreter/ledger/prologue.h"
#include "interpreter/objects.h"

namespace fulmen::interpreter {
namespace {

std::string expected_text(const Step& step) {
  if (!step.weak) return describe(step.expected);
  return referent(step.expected) == Py_None ? "collected" : describe(referent(step.expected));
}

std::string found_text(nb::handle found) {
  if (!found) return "missing";
  return is_constant(found) ? describe(found) : cat("a ", describe(found.type()));
}

}  // namespace

std::string slot_variable(Slot slot) {
  if (slot == kCallableSlot) return "fn";
  if (slot == kArgsSlot) return "args";
  return slot == kKwargsSlot ? "kwargs" : cat("v", slot);
}

std::string Prologue::slot_text(Slot slot, bool as_path) const {
  return as_path && slot < paths_->size() && !(*paths_)[slot].empty() ? (*paths_)[slot] : slot_variable(slot);
}

std::string Prologue::load_text(const Step& step, bool as_path) const {
  std::string from = step.from == kNoSlot ? "" : slot_text(step.from, as_path);
  const auto key = [&] { return step.key ? describe(step.key) : slot_text(step.index, as_path); };
  switch (step.load) {
    case Load::kSlot:
      return from;
    case Load::kConstant:
      return describe(step.key);
    case Load::kWeakConstant:
      return describe(referent(step.key));
    case Load::kDictItem:
      if (as_path && step.key && PyUnicode_Check(step.key.ptr())) {
        constexpr std::string_view kDict = "__dict__";
        if (from.ends_with(".__globals__")) return single_line(text_of(step.key));
        if (from.ends_with(kDict))
          return cat(from.substr(0, from.size() - kDict.size()), single_line(text_of(step.key)));
      }
      return as_path || step.check != Check::kAbsent ? cat(from, "[", key(), "]")
                                                     : cat(from, ".get(", key(), ", MISSING)");
    case Load::kContains:
      return cat("(", key(), " in ", from, ")");
    case Load::kInstanceDict:
    case Load::kTypeDict:
      return cat(from, ".__dict__");
    case Load::kTypeAttribute:
      return as_path ? cat(from, ".", single_line(text_of(step.key))) : cat("class_attribute(", from, ", ", key(), ")");
    case Load::kItem:
      return as_path && step.key ? text_of(step.key) : cat(from, "[", step.index, "]");  // A variable has a name.
    case Load::kElement:
      return cat(from, "[", static_cast<int32_t>(step.index), "]");
    case Load::kField: {
      const bool named = has_type(step.key, PyGetSetDescr_Type) || has_type(step.key, PyMemberDescr_Type);
      return cat(from, ".", named ? identifier(text_of(PyDescr_NAME(step.key.ptr()))) : "field");
    }
    case Load::kLength:
      return cat("len(", from, ")");
    case Load::kKeys:
      return cat("tuple(", from, ")");
    case Load::kQuery: {
      const Query& query = queries_[step.index];
      std::vector<std::string> parts;
      for (const Operand& operand : query.operands) {
        parts.push_back(operand.constant ? describe(operand.constant) : slot_text(operand.slot, as_path));
      }
      if (query.keyword_names) {
        size_t i = parts.size() - elements(query.keyword_names).size();
        for (nb::handle name : elements(query.keyword_names)) parts[i++].insert(0, identifier(text_of(name)) + "=");
      }
      return cat(parts[0], "(", join(std::span(parts).subspan(1)), ")");
    }
  }
  return {};
}

std::string Prologue::failure_text(const Step& step, nb::handle found) const {
  const std::string subject = load_text(step, true);
  if (step.load == Load::kWeakConstant) return "a class that the trace used no longer exists";
  if (!found) return cat(subject, " no longer exists");
  switch (step.check) {
    case Check::kAbsent:
      return cat(subject, " did not exist and is now ", found_text(found));
    case Check::kValue:
      return cat(subject, " was ", expected_text(step), " and is now ", found_text(found));
    case Check::kIdentity:
      return cat(subject, " is no longer the same object (", expected_text(step), ")");
    case Check::kType:
      if (found.type().is(step.weak ? referent(step.expected) : step.expected.ptr()))
        return cat(subject, " is no longer empty");
      return cat(subject, " was a ", expected_text(step), " and is now ", found_text(found));
    case Check::kSame:
      return cat(subject, " is no longer the same object as ", slot_text(step.other, true));
    default:
      const TensorGuard& guard = tensors_[step.other];
      return cat(subject, " was ", guard.description, " and is now ", guard.describe(found));
  }
}

std::string Prologue::print(const std::string& further_checks) const {
  std::string text = "def prologue(fn, args, kwargs):\n";
  for (const Step& step : steps_) {
    std::string subject = load_text(step, false);
    if (step.to != kNoSlot) {
      text += cat("  ", slot_variable(step.to), " = ", subject, "  # ", slot_text(step.to, true), "\n");
      subject = slot_variable(step.to);
    }
    switch (step.check) {
      case Check::kPresent:
        break;
      case Check::kAbsent:
        text += cat("  check(", subject, " is MISSING)\n");
        break;
      case Check::kValue:
        text += cat("  check_value(", subject, ", ", expected_text(step), ")\n");
        break;
      case Check::kIdentity:
        text += cat("  check(", subject, " is ", expected_text(step), ")\n");
        break;
      case Check::kType:
        text += cat("  check(type(", subject, ") is ", expected_text(step),
                    step.must_be_empty ? cat(" and not ", subject) : "", ")\n");
        break;
      case Check::kSame:
        text += cat("  check(", subject, " is ", slot_variable(step.other), ")\n");
        break;
      case Check::kTensor:
        text += cat("  check_tensor(", subject, ", ", python_string(tensors_[step.other].description), ")\n");
        break;
    }
  }
  if (!distinct_.empty()) {
    text += cat("  check_distinct([", join(distinct_, ", ", slot_variable), "], also_from=[",
                join(bystanders_, ", ", slot_variable), "])\n");
  }
  return text + further_checks + "  return True\n";
}

}  // namespace fulmen::interpreter
