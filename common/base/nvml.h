#pragma once

#include <string>

#include "hone/v1/job.pb.h"

namespace hone {

// NVIDIA's management library. It comes with the driver, so it is loaded when it is needed, and a
// machine may lack it. Safe to share between threads.
class Nvml {
 public:
  // Throws Code::kUnavailable, with the reason, if there is no driver that works.
  Nvml();

  std::string driver_version() const;
  // The newest that the driver runs, as 13000 for 13.0.
  int cuda_version() const;
  v1::GpuReading read(const v1::Device& device) const;

 private:
  void* library_;
};

}  // namespace hone
