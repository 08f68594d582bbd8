#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <future>
#include <vector>

namespace hone {

// For work that mostly waits. Runs it for each index below `count`, on up to that many threads.
// After an exception it starts no more, and throws once the others have ended.
inline void for_each_at_once(std::int64_t count, std::int64_t threads,
                             const std::function<void(std::int64_t)>& work) {
  std::atomic<std::int64_t> next = 0;
  const auto take_some = [&] {
    try {
      for (std::int64_t index = next++; index < count; index = next++) work(index);
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> others(std::max<std::int64_t>(std::min(count, threads) - 1, 0));
  for (std::future<void>& other : others) other = std::async(std::launch::async, take_some);
  take_some();
  for (std::future<void>& other : others) other.get();
}

}  // namespace hone
