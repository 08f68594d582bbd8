#pragma once

#include <span>
#include <vector>

#include "common/spec/rollouts.h"
#include "data/examples/token_file.h"
#include "hone/v1/job.pb.h"

namespace hone::data {

// Decides which examples each step takes, from the seed and the step alone. For a given seed the
// random order is Trainer's. Its arguments must outlive it.
class Sampler {
 public:
  Sampler(Examples examples, const v1::Job& job) : examples_(examples), job_(job) {}

  // `step` counts from 1. The steps of a round all get its prompts. The result is valid until the
  // next call.
  Examples examples_of(std::int64_t step);

 private:
  std::int64_t per_round() const { return rounds_.prompts(job_.summary().examples_per_step()); }
  void arrange(std::int64_t epoch);

  Examples examples_;
  const v1::Job& job_;
  spec::Rounds rounds_ = spec::rounds_of(job_.spec());
  std::int64_t epoch_ = -1;
  std::vector<Example> order_;
};

}  // namespace hone::data
