#pragma once

#include "common/tasks/task.h"
#include "worker/parallel/group.h"

namespace hone::parallel {

// The processes of one job. Without a second rank or a stage above 0, there is nothing to connect.
struct Ranks {
  // For tensors on the device: NCCL's or Gloo's.
  Group device;
  // For the host, so that deciding together never waits for a device.
  Group host;
  // The same for the thread that writes a checkpoint.
  Group background;

  int rank() const { return host.rank(); }
  int size() const { return host.size(); }
};

// Returns once all have met. They listen only on the task's address, or else on loopback.
Ranks meet(const Task& task, Reporter& reporter);

// Has the later ranks upload their folders, and the first adopt those files.
void hand_in_shares(const Group& group, const fs::path& folder, Reporter& reporter);

}  // namespace hone::parallel
