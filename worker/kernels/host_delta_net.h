// A gated delta net on a CPU, as one kernel each way. key_dim and value_dim are multiples of
// 2 * kPack, and rows need no alignment.
#pragma once

#include "worker/kernels/delta_net.h"
#include "worker/kernels/host.h"

namespace hone::kernels::host {

struct DeltaNetForward : DeltaLayer {
  Rows out;
  // U and O, [value_heads, tokens, value_dim] each; both or neither.
  float* written;
  float* read;
  DeltaStates states;
};

struct DeltaNetBackward : DeltaLayer {
  const void* d_out;
  float* written;
  float* read;
  Rows d_projected;
  // To be summed over their first dimension; any may be null.
  float* d_convolution_parts;  // [sequences, channels, taps]
  float* d_decay_parts;        // [sequences, value_heads, 2], for a_log and dt_bias.
  float* d_norm_parts;         // [sequences * value_heads, value_dim]
};

// An item is a key head of a sequence; there are `key_heads * sequences`.
void run(const DeltaNetForward& args, Items items);
void run(const DeltaNetBackward& args, Items items);

}  // namespace hone::kernels::host
