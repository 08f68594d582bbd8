// The keys of LoRA, of new tokens and of frozen weights in few bits.
#pragma once

#include <string>
#include <vector>

#include "common/base/error.h"
#include "hone/v1/job_spec.pb.h"

namespace hone::spec {

// The shares of `resolve` that concern these. The second is for jobs of every kind.
void resolve_adapter(v1::JobSpec& spec, Problems& problems, std::vector<std::string>& notices);
void check_quantisation(const v1::JobSpec& spec, Problems& problems,
                        std::vector<std::string>& notices);

// The rest are for a job that has been resolved.
bool uses_lora(const v1::JobSpec& spec);
bool adds_tokens(const v1::JobSpec& spec);
// Whether it rounds its base to 4 or to 8 bits.
bool quantises(const v1::JobSpec& spec);
// Those that `trainable_token_indices` lists.
std::vector<std::int32_t> listed_token_ids(const v1::JobSpec& spec);

}  // namespace hone::spec
