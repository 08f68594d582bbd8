#include "server/service/scorers.h"

#include <spdlog/spdlog.h>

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

Scorers::Attachment::Attachment(Scorers& scorers, JobId job)
    : scorers_(scorers), job_(job), id_(random_id()) {
  scorers_.store_.note([&](Tables& tables) { tables.scorers.attach(job_, id_, scorers_.term_); });
  scorers_.bus_.publish(job);
}

Scorers::Attachment::~Attachment() {
  try {
    scorers_.store_.note([&](Tables& tables) { tables.scorers.detach(job_, id_); });
    scorers_.bus_.publish(job_);
  } catch (const std::exception& error) {
    spdlog::debug("the scorer of job {} is left to lapse: {}", job_, error.what());
  }
}

std::optional<v1::Rollouts> Scorers::Attachment::take() {
  const auto has_news = [&](Tables& tables) {
    const std::optional<ScorerRecord> scorer = tables.scorers.find(job_);
    if (!scorer || scorer->attachment != id_)
      fail(Code::kAborted,
           "this is no longer the scorer of job {}: it has failed, or another has taken over",
           job_);
    return scorer->ticket.empty() && !scorer->scores && !scorer->rollouts_id.empty();
  };
  if (Seconds(since_renewed_.seconds()) < scorers_.term_ / 4 && !scorers_.store_.read(has_news))
    return std::nullopt;
  std::optional<v1::Rollouts> taken;
  scorers_.store_.note([&](Tables& tables) {
    taken.reset();
    tables.scorers.renew(job_, id_, scorers_.term_);
    if (!has_news(tables)) return;
    tables.scorers.set_ticket(job_, random_id());
    taken = tables.scorers.rollouts(job_);
  });
  since_renewed_ = {};
  return taken;
}

std::optional<v1::Rollouts> Scorers::Attachment::overdue(Seconds limit) const {
  return scorers_.store_.read([&](Tables& tables) {
    const std::optional<ScorerRecord> scorer = tables.scorers.find(job_);
    const bool is_late = scorer && scorer->attachment == id_ && scorer->awaits(scorer->ticket) &&
                         scorer->kept > limit;
    return is_late ? std::optional(tables.scorers.rollouts(job_)) : std::nullopt;
  });
}

bool Scorers::lacks_one(Tables& tables, const v1::Job& job) {
  return spec::needs_scorer(job.spec()) && !tables.scorers.has(job_id(job.name()));
}

bool Scorers::lacks_one(const v1::Job& job) {
  return spec::needs_scorer(job.spec()) &&
         store_.read([&](Tables& tables) { return lacks_one(tables, job); });
}

v1::RequestScoresResponse Scorers::request(JobId job, const v1::Rollouts& rollouts) {
  if (rollouts.id().empty()) refuse("rollouts need an id");
  v1::RequestScoresResponse response;
  const std::optional<ScorerRecord> scorer =
      store_.read([&](Tables& tables) { return tables.scorers.find(job); });
  if (!scorer || scorer->has_lapsed) return response;
  response.set_has_scorer(true);
  if (scorer->rollouts_id != rollouts.id()) {
    store_.note([&](Tables& tables) { tables.scorers.set_rollouts(job, rollouts); });
    bus_.publish(job);
  } else if (scorer->scores) {
    *response.mutable_scores() = *scorer->scores;
  }
  return response;
}

void Scorers::answer(const v1::Job& job, const v1::Scores& scores) {
  const JobId id = job_id(job.name());
  store_.note([&](Tables& tables) {
    const std::optional<ScorerRecord> scorer = tables.scorers.find(id);
    if (!scorer || !scorer->awaits(scores.rollouts_id())) return;
    check_scores(scores, tables.scorers.rollouts(id), std::ssize(spec::scorer_columns(job.spec())));
    tables.scorers.set_scores(id, scores);
  });
  bus_.publish(id);
}

bool Scorers::dismiss(JobId job, const std::string& rollouts_id) {
  bool is_dismissed = false;
  store_.note([&](Tables& tables) {
    const std::optional<ScorerRecord> scorer = tables.scorers.find(job);
    is_dismissed = scorer && scorer->awaits(rollouts_id);
    if (is_dismissed) tables.scorers.detach(job, scorer->attachment);
  });
  bus_.publish(job);
  return is_dismissed;
}

}  // namespace hone::server
