#pragma once

#include <functional>

#include "hone/internal/task.pb.h"
#include "worker/agent/lease_keeper.h"

namespace hone::agent {

struct Supervision {
  // Gets the child's events and steps.
  LeaseKeeper& keeper;
  // Kills the child.
  std::stop_token stop;
  // Asks it to save and go.
  std::stop_token leave;
  // Told of each finished step.
  std::function<void()> on_step;
  // Returns once the checkpoint is on the server. It runs beside the child, one at a time.
  std::function<void(const internal::TaskUpdate::CheckpointWritten&)> publish;
};

// Runs the task in a process of its own: hone-trainer if it has a device, and otherwise a
// preparation. Returns its summary, or nothing if it left as it was asked to. A failure or a crash
// is thrown, but only once a checkpoint that was written has been published.
std::optional<v1::Summary> run_child(const internal::Task& task, const Supervision& supervision);

}  // namespace hone::agent
