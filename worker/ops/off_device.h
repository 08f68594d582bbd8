#pragma once

namespace hone::ops {

// While it lives, what its thread allocates is the host's even on a CPU, and does not count against
// the device's memory. So the timing of a save cannot decide whether a step fits.
struct OffDevice {
  static inline thread_local int depth = 0;

  OffDevice() { ++depth; }
  OffDevice(const OffDevice&) = delete;
  OffDevice& operator=(const OffDevice&) = delete;
  ~OffDevice() { --depth; }
};

}  // namespace hone::ops
