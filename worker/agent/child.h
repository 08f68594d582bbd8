#pragma once

#include <functional>

#include "hone/internal/task.pb.h"
#include "worker/agent/lease_keeper.h"
#include "worker/agent/standby.h"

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

// Has the child do the task. Returns its summary, or nothing if it left as it was asked to. A
// failure or a crash is thrown, but only once a checkpoint that was written has been published.
std::optional<v1::Summary> run_child(ChildProcess& child, const internal::Task& task,
                                     const Supervision& supervision);

}  // namespace hone::agent
