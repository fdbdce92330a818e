#include "torch/operators.h"

#include <unordered_map>
#include <unordered_set>

#include "base/text.h"
#include "ops/collectives.h"
#include "ops/known.h"
#include "torch/bridge.h"

namespace fulmen::torch {
namespace {

// These tables are guarded by the GIL and never destroyed, since they outlive the interpreter.
auto& functions = *new std::unordered_map<const OpInfo*, nb::handle>;
auto& checking = *new std::unordered_set<const OpInfo*>;
auto& operators = *new std::unordered_map<PyObject*, Operator>;

}  // namespace

const OpInfo& define_call(OpInfo info, nb::handle function) {
  const auto* record = new OpInfo(std::move(info));
  functions[record] = function.inc_ref();
  return *record;
}

bool checks_values(const OpInfo& info) { return checking.contains(&info); }

nb::handle function_of(const OpInfo& info) {
  if (auto found = functions.find(&info); found != functions.end()) return found->second;
  nb::object function =
      info.target.empty() ? bridge().primitive(info.name.c_str()) : bridge().resolve(info.target.c_str());
  return functions[&info] = function.release();
}

const Operator& Operator::of(nb::handle overload) {
  if (auto found = operators.find(overload.ptr()); found != operators.end()) return found->second;
  Operator op;
  op.facts = bridge().describe_operator(overload);
  auto flag = [&](const char* name) { return is_true(op.facts.attr(name)); };
  op.target = text_of(op.facts.attr("target"));
  op.decomposition = op.facts.attr("decomposition");
  op.symbolic_decomposition = op.facts.attr("symbolic_decomposition");
  op.settings = op.facts.attr("settings");
  op.leaves_memory_unset = flag("leaves_memory_unset");
  op.draws_by_alignment = flag("draws_by_alignment");
  op.mutates = flag("mutates");
  op.may_alias = flag("aliases");
  op.may_be_random = flag("may_be_random");
  op.is_elementwise = flag("is_elementwise");
  op.changes_metadata = flag("changes_metadata");
  op.must_run_eagerly = flag("must_run_eagerly");
  op.reads_values = flag("reads_values");
  op.has_unknown_sizes = flag("has_unknown_sizes");
  op.returns_list = flag("returns_list");
  op.returns_tuple = flag("returns_tuple");
  op.known = ops::find_known(op.target);
  if (op.known == nullptr) op.known = collectives::find(op.target);
  op.known_out_of_place = ops::find_known(text_of(op.facts.attr("out_of_place_target")));

  OpInfo info{.module = text_of(op.facts.attr("module")), .name = text_of(op.facts.attr("name")), .target = op.target};
  OpInfo composite = info;
  composite.family = Family::kComposite;
  op.composite = &define_call(composite, overload);
  for (bool is_random : {false, true}) {
    OpInfo opaque = info;
    opaque.effects = (is_random ? kRandom : 0) | (op.may_alias ? kAliases : 0) | (flag("is_external") ? kExternal : 0);
    if (flag("updates_first_argument")) {
      OpInfo in_place = opaque;
      in_place.effects |= kWrites;
      opaque.in_place = &define_call(in_place, overload);
    }
    if (op.mutates) {
      opaque.name = cat(opaque.module == "ltorch" ? "aten" : opaque.module.substr(opaque.module.rfind('.') + 1), ".",
                        opaque.name, ".", text_of(op.facts.attr("overload_name")));
      opaque.module = "ltorch.on_copies";
    }
    op.opaque_[static_cast<int>(is_random)] = &define_call(opaque, op.facts.attr("function"));
    if (flag("checks_values")) checking.insert(&op.opaque(is_random));
  }
  return operators.emplace(overload.inc_ref().ptr(), std::move(op)).first->second;
}

}  // namespace fulmen::torch
