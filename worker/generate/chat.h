#pragma once

#include "worker/engine/loaded_model.h"

namespace hone::train {

// Runs a CHAT job: answers the chats that the reporter brings, side by side, until it is to leave.
void run_chats(const Task& task, Reporter& reporter, KeptWeights& kept);

}  // namespace hone::train
