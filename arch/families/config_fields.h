// What the readers of config.json share.
#pragma once

#include "arch/architecture.h"

namespace hone::arch {

// Far above any real model, and low enough that products of sizes cannot overflow.
inline constexpr std::int64_t kLargestSize = 1 << 24;
inline constexpr std::int64_t kMostBlocks = 4096;

std::int64_t read_size(Fields& fields, const std::string& key,
                       std::optional<std::int64_t> fallback = {}, std::int64_t most = kLargestSize);
double read_dropout(Fields& fields, const std::string& key, double fallback);
Activation read_activation(Fields& fields, const std::string& key, const std::string& fallback);
// `key` is for the refusal.
Activation activation_named(const std::string& name, const std::string& key);

// The families with an encoder.
ModelConfig read_bart(Fields& fields);
ModelConfig read_marian(Fields& fields);
ModelConfig read_mbart(Fields& fields);
ModelConfig read_t5(Fields& fields);

// LLaVA and LLaVA-NeXT. The second names the twin of a model that transformers cannot load either.
ModelConfig read_llava(Fields& fields);
void refuse_original_llava(Fields& fields);

}  // namespace hone::arch
