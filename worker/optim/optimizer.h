#pragma once

#include <memory>
#include <string>
#include <vector>

#include "hone/v1/job_spec.pb.h"
#include "worker/models/tensor_io.h"
#include "worker/ops/adamw.h"

namespace hone::optim {

// The rule that turns gradients into new weights. Clipping, loss scaling and the schedule are not
// its business: they reach it as scalars.
class Optimizer {
 public:
  virtual ~Optimizer() = default;
  // Updates masters and working copies unless `scalars.skip`, and clears the gradients.
  virtual void update(const ops::UpdateScalars& scalars) = 0;
  // Views of all its state, by names that do not depend on the buffers' layout.
  virtual models::NamedTensors state() const = 0;
};

// The parameters must outlive it.
std::unique_ptr<Optimizer> make_adamw(const models::Parameters& parameters,
                                      const v1::JobSpec& spec);

}  // namespace hone::optim
