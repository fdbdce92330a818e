#pragma once

#include "kernels/hopper_matmul/product.h"

namespace fulmen::kernels {

// The ways in which the Hopper kernel can compute the site's product, with or without its neighbours.
Answer propose_hopper(const Site& site, const Product& product);

// Whether it has so few rows that a step of inference is spent in launching it and in reading b.
bool is_short(int64_t m);

}  // namespace fulmen::kernels
