// The arithmetic that training needs, and what a card can do of it.
#pragma once

#include <optional>
#include <string>

#include "arch/architecture.h"

namespace hone::arch {

// Of a forward and a backward pass. Recomputation, LoRA's thin products and all but products are
// left out.
struct Flops {
  // The part that `dtype: fp8` runs in FP8.
  double block_products;
  double head_and_attention;
};

// For one example. A frozen weight needs no product for its gradient.
Flops flops_of(const Architecture& model, std::int64_t tokens, std::int64_t labels,
               bool trains_every_weight, std::int64_t source_tokens = 0);

// A frozen tower is left out, as its features may come from a cache.
double flops_of_image(const Architecture& model, const ImageLayout& image, bool trains_towers);

// In bf16 or fp16, dense and summed in fp32, as the maker gives it. FP8's is twice that. `card` is
// the driver's name for it.
std::optional<double> peak_flops_of(const std::string& card);

}  // namespace hone::arch
