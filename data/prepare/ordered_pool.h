#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

namespace hone::data {

// Runs tasks on its threads, and hands their results to `consume` in the order of the tasks, on the
// one thread that adds them. It holds two tasks a thread at most.
template <class Result>
class OrderedPool {
 public:
  OrderedPool(int threads, std::function<void(Result)> consume) : consume_(std::move(consume)) {
    while (std::ssize(threads_) < threads)
      threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  }

  template <class Task>
  void add(Task task) {
    if (results_.size() == 2 * threads_.size()) consume_oldest();
    const std::lock_guard lock(mutex_);
    results_.push_back(waiting_.emplace_back(std::move(task)).get_future());
    has_task_.notify_one();
  }

  void drain() {
    while (!results_.empty()) consume_oldest();
  }

 private:
  void consume_oldest() {
    std::future<Result> oldest = std::move(results_.front());
    results_.pop_front();
    consume_(oldest.get());
  }

  void work(const std::stop_token& stop) {
    for (;;) {
      std::unique_lock lock(mutex_);
      has_task_.wait(lock, stop, [&] { return !waiting_.empty(); });
      if (stop.stop_requested()) return;
      std::packaged_task<Result()> task = std::move(waiting_.front());
      waiting_.pop_front();
      lock.unlock();
      task();
    }
  }

  std::function<void(Result)> consume_;
  std::deque<std::future<Result>> results_;
  std::mutex mutex_;
  std::condition_variable_any has_task_;
  std::deque<std::packaged_task<Result()>> waiting_;
  // Last, so that they end first.
  std::vector<std::jthread> threads_;
};

}  // namespace hone::data
