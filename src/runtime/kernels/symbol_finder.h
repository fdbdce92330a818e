#pragma once

#include <dlfcn.h>

namespace fulmen::kernels {

// Fills function pointers from a library that `dlopen` gave.
struct SymbolFinder {
  void* library;
  bool found_all = true;

  template <class Function>
  void operator()(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    found_all &= function != nullptr;
  }
};

}  // namespace fulmen::kernels
