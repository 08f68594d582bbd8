// The keys of the methods that learn from the model's own answers.
#pragma once

#include <string>
#include <vector>

#include "common/base/json.h"
#include "hone/v1/job_spec.pb.h"

namespace hone::spec {

// The obstacle of a job that is queued.
inline constexpr const char* kAwaitsScorer =
    "it needs a scorer: `hone score JOB --reward_command PROGRAM`, or Job.score in Python";

// A round writes the answers to some prompts, and then takes its steps on them.
struct Rounds {
  std::int64_t answers_per_prompt = 1;
  // Each step takes one slice of the answers, and each slice has so many turns.
  std::int64_t slices = 1;
  std::int64_t iterations = 1;

  std::int64_t steps() const { return slices * iterations; }
  std::int64_t prompts(std::int64_t answers_per_step) const {
    return answers_per_step * slices / answers_per_prompt;
  }
};

// The share of `resolve` that concerns these.
void resolve_rollouts(v1::JobSpec& spec, Problems& problems, std::vector<std::string>& notices);

// The rest are for a job that has been resolved. For all methods but `grpo`, a round is one step.
Rounds rounds_of(const v1::JobSpec& spec);
// As a list.
Json graders_of(const v1::JobSpec& spec);
// Of the rewards that a client computes, in the order of its columns. Empty if it needs no scorer.
std::vector<std::string> scorer_columns(const v1::JobSpec& spec);
inline bool needs_scorer(const v1::JobSpec& spec) { return !scorer_columns(spec).empty(); }

}  // namespace hone::spec
