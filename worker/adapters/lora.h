// LoRA, applied to a model from outside.
#pragma once

#include "arch/lora_config.h"
#include "worker/model/model.h"
#include "worker/model/weights/base_weights.h"

namespace hone::adapters {

using arch::kDownSuffix;
using arch::kPeftPrefix;
using arch::kUpSuffix;
using arch::LoraConfig;

// Declares the adapter's parameters, as trained. Call it before the model is allocated.
void attach_lora(models::Model& model, const LoraConfig& config);
// LoRA+: the matrices B and all vectors learn so many times as fast. It too comes before that.
void hasten_ups(models::Model& model, double ratio);
// Starts a new adapter as PEFT does: A is uniform within 1 / sqrt(inputs), B stays zero, and
// magnitudes and tokens' rows are the base's.
void initialise_lora(const models::Model& model, const LoraConfig& config,
                     const models::BaseWeights& base, std::uint64_t seed);

// Gives the blocks' adapted weights the margin that ops/wide_lora.h needs, before they are
// allocated. Returns its width, which is 0 if no weight can have one.
std::int64_t widen_for_lora(models::Model& model);

}  // namespace hone::adapters
