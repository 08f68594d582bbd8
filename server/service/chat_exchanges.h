#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>

#include "hone/v1/worker_service.pb.h"
#include "server/bus/notifier.h"
#include "server/service/fleet.h"

namespace hone::server {

// The chats on their way to the workers of CHAT jobs, and the answers on their way back. None of it
// is stored. A job's topic tells of each chat that comes or goes. Safe to share between threads.
class ChatExchanges {
 public:
  // Keeps a chat before a job for as long as it lives.
  class Exchange {
   public:
    Exchange(ChatExchanges& all, JobId job, v1::Chat chat);
    Exchange(const Exchange&) = delete;
    Exchange& operator=(const Exchange&) = delete;
    ~Exchange();

    JobId job() const { return job_; }
    // What has come since the last call, after waiting that long for any.
    std::vector<v1::ChatPiece> take(Seconds timeout);
    // Whether its answers have begun under another lease, and so will not be finished.
    bool is_broken_off(const std::string& present_lease) const;
    // Whether it waits for a job that is making way for another.
    bool is_held_back() const;

   private:
    friend class ChatExchanges;
    ChatExchanges& all_;
    JobId job_;
    v1::Chat chat_;
    // Under which it was last given out, and whose token has that.
    std::string lease_id_;
    std::string lease_holder_;
    // 0 until its first piece.
    std::int64_t last_push_ = 0;
    std::vector<v1::ChatPiece> pieces_;
    std::condition_variable arrived_;
  };

  ChatExchanges(std::function<Seconds()> clock, Notifier& notifier)
      : clock_(std::move(clock)), notifier_(notifier) {}

  // For the holder of the job's lease. A job gets no new chat while it is stopping, or once it has
  // had a rival for its device for a while. It then leaves as soon as its answers have ended.
  v1::PullChatsResponse pull(const JobRecord& record, const v1::PullChatsRequest& request,
                             bool has_rival);
  // Passes over the pieces of chats that were not given out under that lease to that user.
  void push(const v1::PushChatsRequest& request, const std::string& user);

  // How long the job has had no chat, as far as this server has seen.
  Seconds idle_time(JobId job);
  void forget(JobId job);

 private:
  struct Line {
    // Oldest first.
    std::list<Exchange*> waiting;
    Seconds last_used;
    std::optional<Seconds> rival_since;
    bool makes_way = false;
  };
  Line& line_of(JobId job);

  std::function<Seconds()> clock_;
  Notifier& notifier_;
  std::mutex mutex_;
  std::map<JobId, Line> lines_;
  std::map<std::string, Exchange*> by_id_;
};

}  // namespace hone::server
