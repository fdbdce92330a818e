#pragma once

#include "interpreter/ledger/ledger.h"

// How to make again an iterator that the trace has made and perhaps advanced.
namespace fulmen::interpreter {

// A `fulmen._lookasides.intrinsics.IteratorRecipe`, or null if the iterator is none of the built-in ones.
nb::object recipe_of(Ledger& ledger, nb::handle iterator);

// A loop's iterator waits for the next piece as a recipe, from which that piece makes one of its own to trace. One
// that anything else refers to stays itself.
nb::object as_recipe(Ledger& ledger, nb::object iterator);
bool is_recipe(nb::handle object);

}  // namespace fulmen::interpreter
