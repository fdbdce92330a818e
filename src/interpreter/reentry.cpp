#include "interpreter/reentry.h"

#include "interpreter/interpreter.h"

namespace fulmen::interpreter {

nb::object Reentry::call(nb::handle callable, nb::handle args) const {
  return interpreter_->call(callable, {interpreter_->collect(args), {}});
}

nb::object Reentry::attribute(nb::handle object, const char* name) const {
  return interpreter_->get_attribute(object, checked(PyUnicode_InternFromString(name)));
}

nb::object Reentry::item(nb::handle dict, nb::handle key) const { return interpreter_->ledger.dict_item(dict, key); }

nb::object Reentry::query(nb::handle callable, nb::handle args) const {
  return interpreter_->ledger.query(callable, {interpreter_->collect(args), {}});
}

bool Reentry::existed_before(nb::handle object) const { return interpreter_->ledger.has_source(object); }

Slot Reentry::slot_of(nb::handle object) const { return interpreter_->ledger.anchor(object); }

}  // namespace fulmen::interpreter
