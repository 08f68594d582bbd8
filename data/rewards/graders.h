// Rewards that are stated as data, so that a worker can compute them.
#pragma once

#include <functional>

#include "data/rewards/text_template.h"
#include "hone/v1/job_spec.pb.h"

namespace hone::data {

// Safe to share between threads.
struct Grader {
  std::string name;
  // Refuses a row that it cannot grade any answer by, so an empty answer serves to check a row.
  std::function<double(const Graded&)> grade;
};

// Refuses, by name, what a grader lacks or cannot have.
std::vector<Grader> make_graders(const v1::JobSpec& spec);

}  // namespace hone::data
