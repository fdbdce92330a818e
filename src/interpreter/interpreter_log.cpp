#include "interpreter/interpreter_log.h"

#include "interpreter/objects.h"

namespace fulmen::interpreter {

void InterpreterLog::add(const nb::tuple& entry) {
  if (is_kept_) entries_.append(entry);
}

void InterpreterLog::enter(nb::handle code) {
  add(nb::make_tuple("enter", code, nb::none()));
  if (!shows_progress_ || !shown_.insert(code.ptr()).second) return;
  const auto* fields = reinterpret_cast<PyCodeObject*>(code.ptr());
  PySys_FormatStderr("Fulmen interprets %U (%U:%d)\n", fields->co_qualname, fields->co_filename,
                     fields->co_firstlineno);
}

void InterpreterLog::execute(nb::handle code, int offset) { add(nb::make_tuple("execute", code, 2 * offset)); }

void InterpreterLog::leave(nb::handle code, const char* how) { add(nb::make_tuple("leave", code, how)); }

void InterpreterLog::divert(nb::handle callable, nb::handle stand_in) {
  add(nb::make_tuple("divert", qualified_name(callable).c_str(), qualified_name(stand_in).c_str()));
}

void InterpreterLog::call_natively(nb::handle callable) {
  add(nb::make_tuple("native", qualified_name(callable).c_str(), nb::none()));
}

}  // namespace fulmen::interpreter
