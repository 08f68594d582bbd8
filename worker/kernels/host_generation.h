// The CPU's kernels for generating a token.
#pragma once

#include "worker/kernels/host.h"
#include "worker/kernels/paged_attention.h"
#include "worker/kernels/sampling.h"

namespace hone::kernels::host {

// scale * (x weightᵀ + bias), for so few rows that reading the weight is most of the work. Each
// result is the same whatever the other rows are.
inline constexpr int kPanelOutputs = 4;
struct ThinProduct {
  Element element;
  int rows;
  int inputs;
  std::int64_t outputs;  // Any number.
  float scale;
  const float* x;
  // [outputs, inputs], with a stride.
  const void* weight;
  std::int64_t stride;
  const void* bias;  // May be null.
  void* out;
};

// An item is a panel of outputs.
void run(const ThinProduct& args, Items items);
// An item is a head of a sequence.
void run(const PagedAttention& args, Items items);
// An item is a row.
void run(const Sampling& args, Items items);

}  // namespace hone::kernels::host
