#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>

namespace hone::server {

// Wakes the threads that wait on a topic, and no others. Safe to share between threads.
class Notifier {
 public:
  using Topic = std::int64_t;

  // Misses nothing from its construction on, so: subscribe, look, and only then wait.
  class Subscription {
   public:
    Subscription(Notifier& notifier, Topic topic);
    Subscription(const Subscription&) = delete;
    Subscription& operator=(const Subscription&) = delete;
    ~Subscription();

    // Returns whether there was news since the last wait. Throws Code::kUnavailable once closed.
    bool wait_for(std::chrono::duration<double> timeout);

   private:
    friend class Notifier;
    Notifier& notifier_;
    std::multimap<Topic, Subscription*>::iterator entry_;
    std::condition_variable wake_;
    bool news_ = false;
  };

  void notify(Topic topic);
  // Ends every wait, now and later, so that the server can stop.
  void close();

 private:
  std::mutex mutex_;
  std::multimap<Topic, Subscription*> subscriptions_;
  bool closed_ = false;
};

}  // namespace hone::server
