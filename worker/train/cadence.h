#pragma once

#include "hone/v1/job.pb.h"

namespace hone::train {

// What Trainer's strategies ask for after a step.
struct Due {
  bool log;
  bool evaluate;
  bool save;
};

Due due_after(std::int64_t step, const v1::Job& job);

}  // namespace hone::train
