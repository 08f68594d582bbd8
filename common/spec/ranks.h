// How a job is divided among its ranks, under Hone's keys and under those of other libraries.
#pragma once

#include <string>
#include <vector>

#include "common/base/error.h"
#include "hone/v1/job_spec.pb.h"

namespace hone::spec {

// The share of `resolve` that concerns these. It leaves only `zero_stage` and `offload_optimizer`.
void resolve_ranks(v1::JobSpec& spec, Problems& problems, std::vector<std::string>& notices);

// The stages that the planner may choose from, lowest first.
std::vector<int> usable_stages(const v1::JobSpec& spec);

}  // namespace hone::spec
