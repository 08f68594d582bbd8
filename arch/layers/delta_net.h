// The gated delta net: a recurrent layer that stands where attention would.
// worker/model/layers/delta_net.cpp runs it.
#pragma once

#include "arch/layers/cost.h"

namespace hone::arch {

struct DeltaNet {
  // [queries, keys and values | the output's gate | strength of writing | decay]
  Linear input;
  // Causal, and of each channel of the queries, keys and values by itself. Its inputs are its taps.
  Linear convolution;
  // The two have a value for each value head, and set how fast its state decays.
  BareTensor a_log;
  BareTensor dt_bias;
  // Of each value head, before the gate.
  Norm norm;
  Linear output;
  std::int64_t key_heads = 0;
  std::int64_t value_heads = 0;
  std::int64_t key_dim = 0;
  std::int64_t value_dim = 0;
};

void list_modules(const DeltaNet& layer, const ModuleLister& list);
LayerMemory memory_of(const DeltaNet& layer, const StackLoad& load, const TrainingMode& mode);
LayerProducts products_of(const DeltaNet& layer, std::int64_t tokens, std::int64_t source_tokens);

}  // namespace hone::arch
