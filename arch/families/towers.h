// The vision towers that are published by themselves, and that several families take.
#pragma once

#include "arch/architecture.h"
#include "common/base/json.h"

namespace hone::arch {

inline constexpr std::int64_t kLargestTile = 4096;

// A block of a vision transformer, by the paths of its modules. All have biases.
struct VitBlock {
  const char* norm1;
  // One path, or three.
  std::vector<std::string> qkv;
  const char* output;
  const char* norm2;
  const char* up;
  const char* down;

  Block describe(std::int64_t width, std::int64_t heads, std::int64_t wide, Activation activation,
                 double epsilon) const;
};

// Refuses a tower that is not for three colours, or that has dropout.
void check_plain_tower(Fields& config);

// Each of these has no path yet, and gives the states after all of its blocks.

// CLIP's or SigLIP's, from a `vision_config`. What follows the blocks is listed as unused.
Stack describe_clip_like(Fields& config);
// Has such a tower give other layers' states, each as transformers numbers them. `key` is for a
// refusal.
void take_layers(Stack& tower, std::vector<std::int64_t> layers, const char* key);
// Or its last, after the norm that follows them.
void use_final_norm(Stack& tower);

// The `vision_config` in the config.json of a whole CLIP or SigLIP, or of such a tower, without its
// pooling head. Nothing for any other.
std::optional<Json> clip_like_config(const Json& config);

// With a `resolution` of 0, these read tiles of the size that they were made for.
Stack describe_dinov2(Fields& config, std::int64_t resolution);
// A ConvNeXt or a SigLIP in timm's files. A ConvNeXt gives the states after each of its stages.
Stack describe_timm_tower(Fields& config, std::int64_t resolution);

}  // namespace hone::arch
