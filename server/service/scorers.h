#pragma once

#include "common/base/stopwatch.h"
#include "hone/v1/worker_service.pb.h"
#include "server/bus/bus.h"
#include "server/store/store.h"

namespace hone::server {

// The clients that compute jobs' rewards, and the answers on their way between a worker and one of
// those. The two may call different servers. If the store loses any of it, both ask again. A job's
// topic tells of each change. Safe to share between threads.
class Scorers {
 public:
  // Makes a client the scorer of a job for as long as it lives, unless it is displaced.
  class Attachment {
   public:
    Attachment(Scorers& scorers, JobId job);
    Attachment(const Attachment&) = delete;
    Attachment& operator=(const Attachment&) = delete;
    ~Attachment();

    // To be called several times a term. Those that it has not been given yet. Throws
    // Code::kAborted once it is not the scorer.
    std::optional<v1::Rollouts> take();
    // Those that it has kept unscored for longer than that.
    std::optional<v1::Rollouts> overdue(Seconds limit) const;

   private:
    Scorers& scorers_;
    JobId job_;
    std::string id_;
    Stopwatch since_renewed_;
  };

  // A scorer whose server has died counts for a `term`.
  Scorers(Store& store, Bus& bus, Seconds term)
      : store_(store), bus_(bus), term_(std::max(term, Seconds(5))) {}

  // Whether the job needs a scorer, and has none.
  static bool lacks_one(Tables& tables, const v1::Job& job);
  bool lacks_one(const v1::Job& job);
  // For the worker. Other rollouts than the last take their place.
  v1::RequestScoresResponse request(JobId job, const v1::Rollouts& rollouts);
  // These two do nothing unless the job waits for those rollouts. This one refuses scores that do
  // not fit them.
  void answer(const v1::Job& job, const v1::Scores& scores);
  // Returns whether it has dismissed the job's scorer.
  bool dismiss(JobId job, const std::string& rollouts_id);

 private:
  Store& store_;
  Bus& bus_;
  Seconds term_;
};

}  // namespace hone::server
