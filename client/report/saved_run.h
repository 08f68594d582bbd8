// A run as the folder of its result, or of one of its checkpoints, tells it.
#pragma once

#include "client/report/page.h"
#include "common/base/files.h"

namespace hone::client {

// From its trainer_state.json, which Trainer's own folders have too, and from its model card.
Run read_saved_run(const fs::path& folder);

// Beside the result and not in it, as it quotes the rows. An empty one removes an earlier run's.
void save_comparison(const fs::path& folder, const v1::Event::Comparison& comparison);

}  // namespace hone::client
