// Whether the sequences of a pass may share the tokens that they begin with.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "arch/lora_config.h"

namespace hone::arch {

struct Sharing {
  bool is_on = false;
  // What a token that a sequence takes over counts towards the size of a pass, for the memory that
  // is gathered along the sequence.
  double cost_of_shared_token = 0;
  // Longer sequences have other rotary frequencies, and so share only with each other.
  std::int64_t longest_short = INT64_MAX;

  // As the model needs it, and turned on.
  static Sharing of(const Architecture& model);
  // A job's, unless its checkpoint says otherwise.
  static Sharing of_job(const v1::JobSpec& spec, const Architecture& model,
                        const std::optional<LoraConfig>& lora);
};

// Why sharing would change the job's mathematics; nothing if it would not.
std::optional<std::string> obstacle_to_sharing(const v1::JobSpec& spec, const Architecture& model,
                                               const std::optional<LoraConfig>& lora);

}  // namespace hone::arch
