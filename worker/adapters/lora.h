// LoRA, applied to a model from outside.
#pragma once

#include "arch/lora_config.h"
#include "worker/model/model.h"

namespace hone::adapters {

using arch::kDownSuffix;
using arch::kPeftPrefix;
using arch::kUpSuffix;
using arch::LoraConfig;

// Declares the adapter's parameters, as trained. Call it before the model is allocated.
void attach_lora(models::Model& model, const LoraConfig& config);

// Starts a new adapter as PEFT does: A is uniform within 1 / sqrt(inputs), and B stays zero.
void initialise_lora(const models::Model& model, std::uint64_t seed);

// Gives the blocks' adapted weights the margin that ops/wide_lora.h needs, before they are
// allocated. Returns its width, which is 0 if no weight can have one.
std::int64_t widen_for_lora(models::Model& model);

}  // namespace hone::adapters
