// How a worker's child shows that it has not stalled. Long work calls note_progress for each piece
// that it finishes: a row, a tensor, a block of the model.
#pragma once

#include <atomic>

namespace hone {

inline std::atomic<bool> made_progress = false;

inline void note_progress() { made_progress.store(true, std::memory_order_relaxed); }

}  // namespace hone
