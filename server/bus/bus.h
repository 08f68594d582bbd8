#pragma once

#include <condition_variable>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <string>

#include "server/sql/database.h"

namespace hone::server {

// Wakes the threads of this server that wait on a topic, and no others. It carries nothing, and
// whoever waits also looks again now and then. Safe to share between threads.
class Bus {
 public:
  using Topic = std::int64_t;

  // Misses nothing from its construction on, so: subscribe, look, and only then wait.
  //
  // Subscribers of one `group` would all do the same with the news, so it wakes only the one that
  // has waited longest. When that one goes, it wakes the next two, unless it has settled the news.
  class Subscription {
   public:
    Subscription(Bus& bus, Topic topic, std::string group = "");
    Subscription(const Subscription&) = delete;
    Subscription& operator=(const Subscription&) = delete;
    ~Subscription();

    // Returns whether there was news since the last wait. Throws Code::kUnavailable once closed.
    bool wait_for(Seconds timeout);

    // What it was last woken for has nothing more for its group.
    void settle();
    // From now on it hears all news, and any that went to others meanwhile.
    void leave_group();

   private:
    friend class Bus;

    void join();
    void leave();

    Bus& bus_;
    Topic topic_;
    std::string group_;
    std::list<Subscription*>::iterator entry_;
    std::condition_variable wake_;
    bool has_news_ = false;
    bool is_settled_ = true;
    std::int64_t rounds_before_ = 0;
  };

  virtual ~Bus() = default;

  virtual void publish(Topic topic) { deliver(topic); }
  // Ends every wait, now and later, so that the server can stop.
  void close();

 protected:
  void deliver(Topic topic);
  void deliver_all();

 private:
  struct Group {
    // Oldest first.
    std::list<Subscription*> members;
    std::int64_t rounds = 0;

    void wake(std::size_t most) const;
  };
  using Groups = std::map<std::string, Group>;

  static void wake(Groups& groups);

  std::mutex mutex_;
  std::map<Topic, Groups> topics_;
  bool closed_ = false;
};

}  // namespace hone::server
