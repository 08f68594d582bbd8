#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "common/base/json.h"

namespace hone::arch {

// Rotary positions. Value i of a head and value i + n turn together by position * frequencies[i],
// where n is the number of frequencies. The rest of a wider head does not turn.
struct Rope {
  std::vector<float> frequencies;
  // For `longrope`: a sequence of more than `original_context` tokens takes these instead, at all
  // of its positions.
  std::vector<float> long_frequencies;
  double original_context = 0;
  // Multiplies the cosines and sines.
  double amplitude = 1;
  // What they were made from: the base, and the other settings with their `rope_type`.
  double theta = 0;
  Json scaling;

  std::int64_t rotated_width() const { return 2 * std::ssize(frequencies); }
  bool is_long(std::int64_t length) const {
    return !long_frequencies.empty() && length > original_context;
  }
};

// Where a family reads its settings otherwise than Llama does.
struct RopeDialect {
  // It obeys `partial_rotary_factor`, which the others refuse.
  bool may_be_partial = false;
  // Its own names for types of RoPE.
  std::map<std::string, std::string> type_aliases;
  // Its default for a config without `original_max_position_embeddings` at the top.
  std::optional<double> original_context;
};

// Reads `rope_parameters`, or `rope_theta` with `rope_scaling`.
Rope read_rope(Fields& config, std::int64_t head_dim, std::int64_t context,
               const RopeDialect& dialect);

}  // namespace hone::arch
