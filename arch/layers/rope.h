#pragma once

#include <cstdint>
#include <vector>

#include "common/base/json.h"

namespace hone::arch {

// Rotary positions: pair i of a head turns by position * frequencies[i].
struct Rope {
  std::vector<float> frequencies;
  // Multiplies the cosines and sines.
  double amplitude = 1;
  // What they were made from: the base, and the other settings with their `rope_type`.
  double theta = 0;
  Json scaling;
};

// Reads `rope_parameters`, or `rope_theta` with `rope_scaling`.
Rope read_rope(Fields& config, std::int64_t head_dim, std::int64_t context);

}  // namespace hone::arch
