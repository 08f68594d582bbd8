#pragma once

#include "arch/plan/flops.h"
#include "data/examples/step_split.h"
#include "worker/engine/loaded_model.h"

namespace hone::train {

struct Work {
  double flops = 0;
  // What those would take at the card's peak; 0 if that is unknown.
  double seconds_at_peak = 0;
  // The tokens that shared prefixes have saved, whose arithmetic does not count.
  std::int64_t shared_tokens = 0;
};

// Counts the arithmetic of a job's steps. The model must outlive it.
class WorkMeter {
 public:
  WorkMeter(const LoadedModel& model, const v1::Device& device)
      : model_(model),
        block_speedup_(model.plan().dtype == arch::Dtype::kFp8 ? 2 : 1),
        peak_(model.plan().dtype == arch::Dtype::kFp32
                  ? std::nullopt
                  : arch::peak_flops_of(device.description())) {
    if (peak_) *peak_ *= model.engine().ranks().size();
  }

  // Of unpacked examples.
  Work of(Examples examples, const arch::Layout& layout) const;

 private:
  const LoadedModel& model_;
  double block_speedup_;
  std::optional<double> peak_;
};

}  // namespace hone::train
