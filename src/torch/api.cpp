#include "torch/api.h"

#include "torch/bridge.h"

namespace fulmen::torch {
namespace {

nb::object map_sequence(nb::handle tree, const std::function<nb::object(nb::handle)>& replace) {
  nb::list items;
  bool is_unchanged = true;
  for (nb::handle item : tree) {
    nb::object mapped = map_leaves(item, replace);
    is_unchanged &= mapped.is(item);
    items.append(mapped);
  }
  if (PyList_Check(tree.ptr())) return items;
  if (is_unchanged) return nb::borrow(tree);
  if (PyTuple_CheckExact(tree.ptr())) return nb::tuple(items);
  return nb::hasattr(tree, "_make") ? tree.attr("_make")(items) : tree.type()(items);
}

int interrupt(void* /*unused*/) {
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  return -1;
}

}  // namespace

std::string text_of(nb::handle object) {
  nb::object bytes = checked(PyUnicode_AsEncodedString(nb::str(object).ptr(), "utf-8", "backslashreplace"));
  return {PyBytes_AS_STRING(bytes.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(bytes.ptr()))};
}

bool is_interruption(const nb::python_error& error) {
  static nb::handle stop = bridge().stop_recomputation_error().release();
  return !error.matches(PyExc_Exception) || error.matches(stop);
}

nb::object map_leaves(nb::handle tree, const std::function<nb::object(nb::handle)>& replace) {
  struct Depth {
    Depth() {
      if (Py_EnterRecursiveCall(" in the arguments of a tensor operation") != 0) throw nb::python_error();
    }
    ~Depth() { Py_LeaveRecursiveCall(); }
  } depth;
  if (PyTuple_Check(tree.ptr()) || PyList_Check(tree.ptr())) return map_sequence(tree, replace);
  if (PySlice_Check(tree.ptr())) {
    nb::object parts = map_sequence(nb::make_tuple(tree.attr("start"), tree.attr("stop"), tree.attr("step")), replace);
    return tree.type()(*parts);
  }
  if (!PyDict_CheckExact(tree.ptr())) return replace(tree);
  nb::dict mapped;
  for (auto [key, item] : nb::borrow<nb::dict>(tree)) mapped[key] = map_leaves(item, replace);
  return mapped;
}

std::vector<nb::object> leaves(nb::handle tree) {
  std::vector<nb::object> found;
  map_leaves(tree, [&](nb::handle leaf) { return found.emplace_back(nb::borrow(leaf)); });
  return found;
}

nb::list to_list(const std::vector<nb::object>& items) {
  nb::list list;
  for (const nb::object& item : items) list.append(item.is_valid() ? item : nb::none());
  return list;
}

Entered::Entered(nb::object manager) {
  if (manager.is_valid()) manager.attr("__enter__")();
  manager_ = std::move(manager);
}

Entered::~Entered() {
  if (!manager_.is_valid()) return;
  nb::error_scope pending;
  PyObject* result = PyObject_CallMethod(manager_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None);
  if (result != nullptr) {
    Py_DECREF(result);
  } else if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) != 0) {
    PyErr_Clear();
    Py_AddPendingCall(interrupt, nullptr);  // A destructor cannot throw it.
  } else {
    PyErr_WriteUnraisable(manager_.ptr());
  }
}

}  // namespace fulmen::torch
