#pragma once

#include "kernels/hopper_matmul/epilogue.h"
#include "kernels/hopper_matmul/product.h"

// Finds the launches that one Hopper kernel can do the work of.
namespace fulmen::kernels {

// What a tile belongs to: one product, or two with the same a whose results an epilogue combines.
struct Member {
  std::vector<Product> products;
  std::optional<Epilogue> epilogue;
  size_t epilogue_position = 0;

  std::vector<size_t> positions() const;
};
using Members = std::vector<Member>;

// The product with the first later kernel that can be its epilogue, if there is one.
Member with_epilogue(const Site& site, const Product& product);

// Later products, with their epilogues, that can share a launch with `first` and with each other.
Members find_siblings(const Site& site, const Member& first);

// Where the members' launches can run together: in the place of the first, or else of the last.
std::optional<size_t> find_place(const Site& site, const Members& members);

HopperProblem problem_of(const Site& site, const Members& members);

// Whether any other launch, or the caller, reads that product's result.
bool is_stored(const Site& site, const Member& member, const Product& product);

}  // namespace fulmen::kernels
