#pragma once

#include "server/bus/notifier.h"
#include "server/service/fleet.h"

namespace hone::server {

// The clients that compute jobs' rewards, and the answers on their way between a worker and one of
// those. None of it is stored: after a restart, both ask again. A job's topic tells of each change.
// Safe to share between threads.
class Scorers {
 public:
  // Makes a client the scorer of a job for as long as it lives, unless it is displaced.
  class Attachment {
   public:
    Attachment(Scorers& scorers, JobId job);
    Attachment(const Attachment&) = delete;
    Attachment& operator=(const Attachment&) = delete;
    ~Attachment();

    // Those that it has not been given yet. Throws Code::kAborted once it is not the scorer.
    std::optional<v1::Rollouts> take();
    // Those that it has kept unscored for longer than that.
    std::optional<v1::Rollouts> overdue(Seconds limit) const;

   private:
    Scorers& scorers_;
    JobId job_;
  };

  Scorers(std::function<Seconds()> clock, Notifier& notifier)
      : clock_(std::move(clock)), notifier_(notifier) {}

  // Whether the job needs a scorer, and has none.
  bool lacks_one(const v1::Job& job);
  // For the worker. Other rollouts than the last take their place.
  v1::RequestScoresResponse request(JobId job, const v1::Rollouts& rollouts);
  // These two do nothing unless the job waits for those rollouts. This one refuses scores that do
  // not fit them.
  void answer(const v1::Job& job, const v1::Scores& scores);
  // Returns whether it has dismissed the job's scorer.
  bool dismiss(JobId job, const std::string& rollouts_id);

 private:
  struct Exchange {
    const Attachment* scorer = nullptr;
    v1::Rollouts rollouts;
    // When that scorer took them, and the id that it alone knows them by.
    std::optional<Seconds> taken;
    std::string ticket;
    std::optional<v1::Scores> scores;

    bool awaits(const std::string& id) const { return taken && ticket == id && !scores; }
    v1::Rollouts as_taken() const;
  };

  std::function<Seconds()> clock_;
  Notifier& notifier_;
  std::mutex mutex_;
  // Of the jobs that have a scorer.
  std::map<JobId, Exchange> exchanges_;
};

}  // namespace hone::server
