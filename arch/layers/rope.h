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
  // A query is multiplied by 1 + query_growth * ln(1 + floor(position / original_context)).
  double query_growth = 0;
  // If a token has a position on each of several axes, the one that each frequency takes. A text's
  // axes are time, height and width, and a tower's the last two.
  std::vector<std::int64_t> axes;
  // Each half of a head turns as a head of its own, by its half of the frequencies.
  bool turns_halves_apart = false;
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
  double theta = 10'000;
  // For a config without `rope_parameters` or `rope_scaling`.
  Json parameters = Json::object();
  // If set, it obeys `partial_rotary_factor`, which the others refuse, and this is its default.
  std::optional<double> partial_factor;
  // Its own names for types of RoPE.
  std::map<std::string, std::string> type_aliases;
  // Its default for a config without `original_max_position_embeddings` at the top.
  std::optional<double> original_context;
};

// Reads `rope_parameters`, or `rope_theta` with `rope_scaling`.
Rope read_rope(Fields& config, std::int64_t head_dim, std::int64_t context,
               const RopeDialect& dialect);

// For a tower: half of the pairs turn by a patch's row, and the others by its column.
Rope read_axial_rope(Fields& config, std::int64_t head_dim, double usual_theta);

// For a family whose `rope_parameters` have an entry for each type of layer. Before those, the
// full layers had `rope_theta` and `rope_scaling`. The dialect is for this type alone.
Rope read_rope_of_layers(Fields& config, const std::string& layer_type, std::int64_t head_dim,
                         std::int64_t context, RopeDialect dialect);

}  // namespace hone::arch
