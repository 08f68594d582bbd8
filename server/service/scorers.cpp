#include "server/service/scorers.h"

#include <cmath>

#include "common/base/error.h"
#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/spec/rollouts.h"

namespace hone::server {
namespace {

void check_scores(const v1::Scores& scores, const v1::Rollouts& rollouts, std::int64_t columns) {
  if (scores.columns_size() != columns)
    refuse("the job takes {} for each answer, and got {}", counted(columns, "reward"),
           scores.columns_size());
  const std::vector<std::string> places = places_of_answers(rollouts);
  for (const v1::Scores::Column& column : scores.columns()) {
    if (column.values_size() != std::ssize(places))
      refuse("there are {} for {}", counted(column.values_size(), "score"),
             counted(std::ssize(places), "answer"));
    for (int at = 0; at < column.values_size(); ++at) {
      if (!std::isfinite(column.values(at)))
        refuse("the score of an answer to {} is {}", places[at], column.values(at));
    }
    for (const int number : column.abstentions()) {
      if (number < 0 || number >= column.values_size())
        refuse("there is no answer {} to abstain from", number);
    }
  }
}

}  // namespace

v1::Rollouts Scorers::Exchange::as_taken() const {
  v1::Rollouts copy = rollouts;
  copy.set_id(ticket);
  return copy;
}

Scorers::Attachment::Attachment(Scorers& scorers, JobId job) : scorers_(scorers), job_(job) {
  const std::lock_guard lock(scorers_.mutex_);
  Exchange& exchange = scorers_.exchanges_[job];
  exchange.scorer = this;
  exchange.taken.reset();
  scorers_.notifier_.notify(job);
}

Scorers::Attachment::~Attachment() {
  const std::lock_guard lock(scorers_.mutex_);
  const auto found = scorers_.exchanges_.find(job_);
  if (found != scorers_.exchanges_.end() && found->second.scorer == this)
    scorers_.exchanges_.erase(found);
  scorers_.notifier_.notify(job_);
}

std::optional<v1::Rollouts> Scorers::Attachment::take() {
  const std::lock_guard lock(scorers_.mutex_);
  const auto found = scorers_.exchanges_.find(job_);
  if (found == scorers_.exchanges_.end() || found->second.scorer != this)
    fail(Code::kAborted,
         "this is no longer the scorer of job {}: it has failed, or another has taken over", job_);
  Exchange& exchange = found->second;
  if (exchange.taken || exchange.scores || exchange.rollouts.id().empty()) return std::nullopt;
  exchange.taken = scorers_.clock_();
  exchange.ticket = random_id();
  return exchange.as_taken();
}

std::optional<v1::Rollouts> Scorers::Attachment::overdue(Seconds limit) const {
  const std::lock_guard lock(scorers_.mutex_);
  const auto found = scorers_.exchanges_.find(job_);
  if (found == scorers_.exchanges_.end()) return std::nullopt;
  const Exchange& exchange = found->second;
  const bool is_late =
      exchange.taken && !exchange.scores && scorers_.clock_() - *exchange.taken > limit;
  return is_late && exchange.scorer == this ? std::optional(exchange.as_taken()) : std::nullopt;
}

bool Scorers::lacks_one(const v1::Job& job) {
  if (!spec::needs_scorer(job.spec())) return false;
  const std::lock_guard lock(mutex_);
  return !exchanges_.contains(job_id(job.name()));
}

v1::RequestScoresResponse Scorers::request(JobId job, const v1::Rollouts& rollouts) {
  if (rollouts.id().empty()) refuse("rollouts need an id");
  v1::RequestScoresResponse response;
  const std::lock_guard lock(mutex_);
  const auto found = exchanges_.find(job);
  if (found == exchanges_.end()) return response;
  Exchange& exchange = found->second;
  if (exchange.rollouts.id() != rollouts.id()) {
    exchange = {exchange.scorer, rollouts};
    notifier_.notify(job);
  }
  response.set_has_scorer(true);
  if (exchange.scores) *response.mutable_scores() = *exchange.scores;
  return response;
}

void Scorers::answer(const v1::Job& job, const v1::Scores& scores) {
  const std::lock_guard lock(mutex_);
  const auto found = exchanges_.find(job_id(job.name()));
  if (found == exchanges_.end() || !found->second.awaits(scores.rollouts_id())) return;
  check_scores(scores, found->second.rollouts, std::ssize(spec::scorer_columns(job.spec())));
  found->second.scores = scores;
  notifier_.notify(found->first);
}

bool Scorers::dismiss(JobId job, const std::string& rollouts_id) {
  const std::lock_guard lock(mutex_);
  const auto found = exchanges_.find(job);
  if (found == exchanges_.end() || !found->second.awaits(rollouts_id)) return false;
  exchanges_.erase(found);
  notifier_.notify(job);
  return true;
}

}  // namespace hone::server
