// Arithmetic on a model's shape: its size, and how much of a step fits on a device at once.
#pragma once

#include <cstdint>
#include <optional>

#include "shapes/model_config.h"

namespace hone::shapes {

std::int64_t parameter_count(const ModelConfig& config);

// The bytes of the weights, with fp32 masters, gradients and AdamW's moments for those trained.
std::int64_t resident_bytes(std::int64_t frozen, std::int64_t trained, std::int64_t element_size);

struct LayoutRequest {
  // What is left of the device after resident_bytes.
  std::int64_t free_bytes;
  std::int64_t element_size;
  std::int64_t longest_example;
  // The ATen twins keep more for the backward pass than the kernels do.
  bool has_kernels;
  // Unset, the plan decides.
  std::optional<bool> recompute;
};

// How a step is cut into passes. It changes speed, memory and rounding, never the mathematics.
struct Layout {
  // A longer example is a pass of its own.
  std::int64_t tokens_per_pass;
  // Labelled tokens whose logits exist at one time.
  std::int64_t rows_per_head_chunk;
  bool recompute;
};

// The same request always gives the same layout.
Layout plan_layout(const ModelConfig& config, const LayoutRequest& request);

}  // namespace hone::shapes
