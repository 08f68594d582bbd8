// What Qwen's families share.
#pragma once

#include "arch/families/llama.h"

namespace hone::arch {

Architecture describe_qwen2_like(Fields& config, const LlamaDefaults& defaults);
Architecture describe_qwen3_like(Fields& config, const LlamaDefaults& defaults);

// Gives a text model Qwen3-VL's tower, and positions on three axes that take turns. `section` is
// the default of `mrope_section`, and `deepstack` that of `deepstack_visual_indexes`, if it has
// any.
void add_qwen3_tower(Fields& config, Architecture& model, const std::vector<std::int64_t>& section,
                     const std::optional<std::vector<std::int64_t>>& deepstack);

}  // namespace hone::arch
