#pragma once

#include <optional>

#include "common/base/stopwatch.h"
#include "worker/engine/device.h"

namespace hone::train {

// Traces a few of the first rank's steps in a row with LibTorch's profiler, if the job asks for
// that, and writes `profile/` in the task's output folder. Its arguments must outlive it.
class Profiler {
 public:
  Profiler(const Task& task, const Device& device, Reporter& reporter)
      : task_(task), device_(device.id), reporter_(reporter) {}
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler();

  // The first steps of an attempt are passed over, since they set the libraries up.
  void before_step(std::int64_t step);
  // Whether the steps that it has traced are enough.
  bool has_enough() const;
  // Ends the trace, if there is one. Nothing but steps may be in it.
  void finish();

 private:
  void wait_for_device() const;

  const Task& task_;
  at::Device device_;
  Reporter& reporter_;
  std::int64_t steps_seen_ = 0;
  std::int64_t first_step_ = 0;
  std::int64_t last_step_ = 0;
  // Set while it traces.
  std::optional<Stopwatch> tracing_;
};

}  // namespace hone::train
