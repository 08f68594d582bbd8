// How a worker's child shows that it has not stalled. Long work calls note_progress for each piece
// that it finishes: a row, a tensor, a block of the model.
#pragma once

#include <atomic>

namespace hone {

inline std::atomic<bool> made_progress = false;

inline void note_progress() { made_progress.store(true, std::memory_order_relaxed); }

// While one lives, the process waits for another rank, and it is that one which may have stalled.
struct Waiting {
  static inline std::atomic<int> count = 0;

  Waiting() { ++count; }
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;
  ~Waiting() { --count; }
};

}  // namespace hone
