#pragma once

#include <functional>
#include <string>

#include "torch/python.h"

// Helpers for Python objects.
namespace fulmen::torch {

inline bool is_true(const nb::object& object) { return object.ptr() == Py_True; }
std::string text_of(nb::handle object);  // str(object)

// Whether an exception only asks to stop, as Ctrl-C and a checkpoint that has recomputed enough do.
bool is_interruption(const nb::python_error& error);

// Rebuilds nested tuples, lists, dicts and slices with each leaf replaced.
nb::object map_leaves(nb::handle tree, const std::function<nb::object(nb::handle)>& replace);
std::vector<nb::object> leaves(nb::handle tree);

nb::list to_list(const std::vector<nb::object>& items);  // Null becomes None.

// Holds a Python context manager open. Its `__exit__` is not told about exceptions.
class Entered {
 public:
  Entered() = default;
  explicit Entered(nb::object manager);
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;
  ~Entered();

 private:
  nb::object manager_;
};

}  // namespace fulmen::torch
