// Readers of single settings in a config.json. Each refuses a value out of range, by its key.
#pragma once

#include "arch/families/families.h"

namespace hone::arch {

// Far above any real model, and low enough that products of sizes cannot overflow.
inline constexpr std::int64_t kLargestSize = 1 << 24;
inline constexpr std::int64_t kMostBlocks = 4096;

std::int64_t read_size(Fields& fields, const std::string& key, std::int64_t fallback,
                       std::int64_t most = kLargestSize);
double read_dropout(Fields& fields, const std::string& key, double fallback);
std::int32_t read_token(Fields& fields, const std::string& key, std::int64_t fallback,
                        std::int64_t vocab_size);
Activation read_activation(Fields& fields, const std::string& key, const std::string& fallback);
// Above 0.
double read_factor(Fields& fields, const std::string& key, double fallback);
// As Attention::soft_cap has it. Null in the config means no cap.
double read_soft_cap(Fields& fields, const std::string& key, double fallback);
// For a setting that changes the mathematics, and that Hone has only as `usual`.
void refuse_unless(Fields& fields, const std::string& key, const Json& usual);
// `key` is for the refusal.
Activation activation_named(const std::string& name, const std::string& key);

}  // namespace hone::arch
