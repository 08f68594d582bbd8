#pragma once

#include "server/store/job_table.h"

namespace hone::server {

// The client that computes a job's rewards, and where the job's latest rollouts stand.
struct ScorerRecord {
  std::string attachment;
  // Its server has not vouched for it in time.
  bool has_lapsed;
  // Empty before the first.
  std::string rollouts_id;
  // Once it has taken them: the id that it alone knows them by, and how long ago that was.
  std::string ticket;
  Seconds kept{0};
  std::optional<v1::Scores> scores;

  bool awaits(const std::string& id) const { return !ticket.empty() && ticket == id && !scores; }
};

class ScorerTable {
 public:
  explicit ScorerTable(Database& database) : database_(database) {}

  // In a write, this locks it.
  std::optional<ScorerRecord> find(JobId job);
  bool has(JobId job);
  // Under their ticket.
  v1::Rollouts rollouts(JobId job);

  // It takes the place of any other, and lapses after `term` unless it is renewed.
  void attach(JobId job, const std::string& attachment, Seconds term);
  void renew(JobId job, const std::string& attachment, Seconds term);
  void detach(JobId job, const std::string& attachment);
  void drop_lapsed_for(Seconds age);

  void set_rollouts(JobId job, const v1::Rollouts& rollouts);
  void set_ticket(JobId job, const std::string& ticket);
  void set_scores(JobId job, const v1::Scores& scores);

 private:
  Database& database_;
};

}  // namespace hone::server
