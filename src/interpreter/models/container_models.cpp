// Models of the container methods that touch one element, and so need not guard the rest.
#include "base/error.h"
#include "interpreter/models/natives.h"

namespace fulmen::interpreter {
namespace {

void prepare_key(Interpreter& in, Arguments& a) {
  if (in.is_symbolic(a[1]) || PyTuple_Check(a[1].ptr())) a[1] = in.tracer.pinned(a[1]);
  in.prepare_key(a[0], a[1]);
}

nb::object lookup(Interpreter& in, Arguments& a) {
  prepare_key(in, a);
  return in.ledger.dict_item(a[0], a[1]);
}

nb::object dict_getitem(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  if (nb::object value = lookup(in, a)) return value;
  if (const nb::object missing = in.special(a[0], "__missing__"_id))
    return in.call_method(missing, a[0], arguments_of(a[1]));
  raise_with_value(PyExc_KeyError, a[1]);
}

nb::object dict_get(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  if (nb::object value = lookup(in, a)) return value;
  return a.size() == 3 ? a[2] : nb::none();
}

nb::object dict_setitem(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  prepare_key(in, a);
  in.ledger.store_item(a[0], a[1], argument(a, 2));
  return nb::none();
}

nb::object dict_pop(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  if (nb::object value = lookup(in, a)) {
    in.ledger.store_item(a[0], a[1], {});
    return value;
  }
  if (const nb::handle fallback = argument(a, 2, "default"_id)) return nb::borrow(fallback);
  raise_with_value(PyExc_KeyError, a[1]);
}

nb::object dict_setdefault(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  if (nb::object value = lookup(in, a)) return value;
  nb::object value = a.size() == 3 ? a[2] : nb::none();
  in.ledger.store_item(a[0], a[1], value);
  return value;
}

nb::object dict_update(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  if (a.size() == 2 && (PyDict_Check(a[1].ptr()) || in.try_attribute(a[1], "keys"_id))) {
    in.update_dict(a[0], a[1], false);
  } else if (a.size() == 2) {
    const nb::object iterator = in.get_iterator(a[1]);
    for (int index = 0; const nb::object item = in.next(iterator); ++index) {
      const std::vector<nb::object> pair = in.collect(item);
      if (pair.size() != 2) {
        raise_error(PyExc_ValueError,
                    cat("dictionary update sequence element #", index, " has length ", pair.size(), "; 2 is required"));
      }
      in.prepare_key(a[0], pair[0]);
      in.ledger.store_item(a[0], pair[0], pair[1]);
    }
  }
  if (a.keywords) in.update_dict(a[0], a.keywords, false);
  return nb::none();
}

nb::object dict_copy(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  nb::dict copy;
  in.update_dict(copy, a[0], false);
  return copy;
}

nb::object contains(Interpreter& in, nb::handle callable, Arguments& a) {
  if (PySet_Check(a[1].ptr())) return call_with_signature(in, callable, a, "h");
  prepare_key(in, a);
  return boolean(in.ledger.contains(a[0], a[1]));
}

nb::object list_getitem(Interpreter& in, nb::handle callable, Arguments& a) {
  a[1] = in.to_number(a[1]);
  if (PyLong_Check(a[1].ptr())) {
    in.ledger.read_element(a[0], PyNumber_AsSsize_t(a[1].ptr(), nullptr));
  } else {
    in.ledger.read_contents(a[0]);
  }
  return call_natively(callable, arguments_of(in.ledger.view(a[0]), a[1]));
}

nb::object list_setitem(Interpreter& in, nb::handle callable, Arguments& a) {
  a[1] = in.to_number(a[1]);
  if (PyLong_Check(a[1].ptr()) && in.ledger.store_element(a[0], PyNumber_AsSsize_t(a[1].ptr(), nullptr), a[2]))
    return nb::none();
  if (PySlice_Check(a[1].ptr())) a[2] = tuple_of(in.collect(a[2]));
  return call_with_signature(in, callable, a, "wn-");
}

template <bool kAtFront>
nb::object append(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  in.ledger.append(a[0], a[1], kAtFront);
  return nb::none();
}

template <bool kFromFront>
nb::object pop(Interpreter& in, nb::handle callable, Arguments& a) {
  if (a.size() == 2) a[1] = in.to_number(a[1]);
  const auto is_at = [&](int index) { return a.size() == 2 && same_value(a[1].ptr(), nb::int_(index).ptr()); };
  if (!a.has_keywords() && (a.size() == 1 || is_at(0) || is_at(-1))) {
    if (nb::object element = in.ledger.take(a[0], kFromFront || is_at(0))) return element;
  }
  return call_with_signature(in, callable, a, "wn");
}

template <bool kIsMember>
nb::object store_member(Interpreter& in, nb::handle callable, Arguments& a) {
  // An `id()` that is added and discarded again must leave no effect behind.
  if (PySet_Check(a[1].ptr()) || in.ledger.is_address(a[1])) return call_with_signature(in, callable, a, "wh");
  prepare_key(in, a);
  in.ledger.store_member(a[0], a[1], kIsMember);
  return nb::none();
}

nb::object extend(Interpreter& in, nb::handle callable, Arguments& a) {
  const nb::object iterator = in.get_iterator(a[0].is(a[1]) ? tuple_of(in.collect(a[1])) : a[1]);
  while (const nb::object item = in.next(iterator)) in.ledger.append(a[0], item);
  return has_type(callable, PyWrapperDescr_Type) ? a[0] : nb::none();  // `+=` gives the list.
}

nb::object through_proxy(Interpreter& in, nb::handle callable, Arguments& a) {
  const nb::object method = in.get_attribute(mapping_behind(a[0]), PyDescr_NAME(callable.ptr()));
  a.positional.erase(a.positional.begin());
  return in.call(method, std::move(a));
}

}  // namespace

void declare_container_models() {
  const auto method = [](const char* owner, const char* names, size_t min, size_t max, Model model) {
    declare("builtins", owner, names, {{}, model, min, max});
  };
  method("dict", "__getitem__", 2, 2, dict_getitem);
  method("dict", "get", 2, 3, dict_get);
  method("dict", "__setitem__", 3, 3, dict_setitem);
  method("dict", "__delitem__", 2, 2, dict_setitem);
  method("dict", "pop", 2, 3, dict_pop);
  method("dict", "setdefault", 2, 3, dict_setdefault);
  method("dict", "__init__ update", 1, 2, dict_update);
  method("dict", "copy", 1, 1, dict_copy);
  declare("collections", "OrderedDict", "__setitem__", {{}, dict_setitem, 3, 3});
  declare("collections", "OrderedDict", "__delitem__", {{}, dict_setitem, 2, 2});
  declare("collections", "OrderedDict", "pop", {{}, dict_pop, 2, 3});
  for (const char* owner : {"dict", "set", "frozenset"}) method(owner, "__contains__", 2, 2, contains);
  method("list", "__getitem__", 2, 2, list_getitem);
  method("list", "__setitem__", 3, 3, list_setitem);
  method("list", "append", 2, 2, append<false>);
  method("list", "extend __iadd__", 2, 2, extend);
  method("list", "pop", 1, 2, pop<false>);
  method("set", "add", 2, 2, store_member<true>);
  method("set", "discard", 2, 2, store_member<false>);
  declare("collections", "deque", "append", {{}, append<false>, 2, 2});
  declare("collections", "deque", "appendleft", {{}, append<true>, 2, 2});
  declare("collections", "deque", "extend __iadd__", {{}, extend, 2, 2});
  declare("collections", "deque", "pop", {{}, pop<false>, 1, 1});
  declare("collections", "deque", "popleft", {{}, pop<true>, 1, 1});
  declare(
      "types", "MappingProxyType",
      "__getitem__ __contains__ __len__ __iter__ __reversed__ __eq__ __ne__ __or__ __str__ get keys values items copy",
      {{}, through_proxy, 1, 3});
}

}  // namespace fulmen::interpreter
