#pragma once

#include <stop_token>
#include <string>

#include "hone/v1/job.pb.h"

namespace hone::client {

// Runs a user's shell command once, with a JSON line for each answer as its input. Refuses, with
// the row, anything but a number for each and a clean end within the time limit.
v1::Scores run_reward_command(const std::string& command, const v1::Rollouts& rollouts,
                              double seconds, const std::stop_token& stop);

}  // namespace hone::client
