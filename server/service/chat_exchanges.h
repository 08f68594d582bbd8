#pragma once

#include "common/base/stopwatch.h"
#include "server/bus/bus.h"
#include "server/store/store.h"

namespace hone::server {

// The chats on their way to the workers of CHAT jobs, and the answers on their way back. The two
// ends may call different servers. Each is in the store only until its caller has gone. A job's
// topic tells of each chat that comes or goes. Safe to share between threads.
class ChatExchanges {
 public:
  // Keeps a chat before a job for as long as it lives.
  class Exchange {
   public:
    Exchange(ChatExchanges& all, JobId job, const v1::Chat& chat);
    Exchange(const Exchange&) = delete;
    Exchange& operator=(const Exchange&) = delete;
    ~Exchange();

    JobId job() const { return job_; }
    // What has come since the last call, after waiting that long for any.
    std::vector<v1::ChatPiece> take(Seconds timeout);
    // Whether its answers have begun under another lease, and so will not be finished.
    bool is_broken_off(Tables& tables, const std::string& present_lease) const;
    // Whether it waits for a job that is making way for another.
    bool is_held_back(Tables& tables) const;

   private:
    ChatRecord find(Tables& tables) const;

    ChatExchanges& all_;
    JobId job_;
    std::string id_;
    Bus::Subscription news_;
    std::int64_t last_taken_ = 0;
    Stopwatch since_renewed_;
  };

  // A chat whose server has died is dropped after a `term`.
  ChatExchanges(Store& store, Bus& bus, Seconds term)
      : store_(store), bus_(bus), term_(std::max(term, Seconds(5))) {}

  // For the holder of the job's lease. A job gets no new chat while it is stopping, or once it has
  // had a rival for its device for a while. It then leaves as soon as its answers have ended.
  v1::PullChatsResponse pull(const JobRecord& record, const v1::PullChatsRequest& request,
                             bool has_rival);
  // Passes over the pieces of chats that were not given out under that lease to that user.
  void push(const v1::PushChatsRequest& request, const std::string& user);

  // How long the job has had no chat.
  Seconds idle_time(JobId job);
  void forget(JobId job);
  void drop_lapsed();

 private:
  Store& store_;
  Bus& bus_;
  Seconds term_;
};

}  // namespace hone::server
