#pragma once

#include <functional>

#include "common/base/jobs.h"
#include "hone/internal/task.pb.h"
#include "worker/agent/chat_relay.h"
#include "worker/agent/idle_trainer.h"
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
  // Given the task once a preparation has found its models.
  std::function<void(const internal::Task&)> on_located;
  // These return once the files are on the server. They run beside the child, one at a time.
  // `adopted` are the other ranks' files of the checkpoint, and a share is this rank's of one.
  std::function<void(const internal::TaskUpdate::CheckpointWritten&, const Files& adopted)> publish;
  std::function<Files(const fs::path&)> upload_share;
  // It runs beside the child too, and gives no columns if there will be no scores.
  std::function<v1::Scores(const v1::Rollouts&, const std::stop_token&)> score;
  ChatRelay& chats;
};

struct Done {
  v1::Summary summary;
  // The other ranks' files of the result.
  Files adopted;
};

// Has the child do the task. Returns nothing if it left as it was asked to. A failure, a crash or
// the lack of a scorer is thrown, but only once a checkpoint that was written has been published.
std::optional<Done> run_child(ChildProcess& child, const internal::Task& task,
                              const Supervision& supervision);

}  // namespace hone::agent
