#include "server/store/scorer_table.h"

namespace hone::server {

std::optional<ScorerRecord> ScorerTable::find(JobId job) {
  Rows rows = database_.query(
      "SELECT attachment, end_time < now_micros(), rollouts_id, ticket, now_micros() - taken_time, "
      "scores, scores IS NULL FROM scorers WHERE job = ?" +
          database_.for_update(),
      job);
  if (!rows.next()) return std::nullopt;
  return ScorerRecord{rows.bytes(0),
                      rows.integer(1) == 1,
                      rows.bytes(2),
                      rows.bytes(3),
                      from_micros(rows.integer(4)),
                      rows.integer(6) == 1 ? std::nullopt : rows.message<v1::Scores>(5)};
}

bool ScorerTable::has(JobId job) {
  return database_.integer("SELECT 1 FROM scorers WHERE job = ? AND end_time >= now_micros()", job)
      .has_value();
}

v1::Rollouts ScorerTable::rollouts(JobId job) {
  Rows rows = database_.query("SELECT rollouts, ticket FROM scorers WHERE job = ?", job);
  if (!rows.next()) return {};
  v1::Rollouts found = rows.message<v1::Rollouts>(0).value_or(v1::Rollouts());
  found.set_id(rows.bytes(1));
  return found;
}

void ScorerTable::attach(JobId job, const std::string& attachment, Seconds term) {
  database_.run(
      "INSERT INTO scorers (job, attachment, end_time) VALUES (?1, ?2, now_micros() + ?3) "
      "ON CONFLICT (job) DO UPDATE SET (attachment, end_time, ticket) = (?2, excluded.end_time, "
      "'')",
      job, attachment, to_micros(term));
}

void ScorerTable::renew(JobId job, const std::string& attachment, Seconds term) {
  database_.run("UPDATE scorers SET end_time = now_micros() + ? WHERE job = ? AND attachment = ?",
                to_micros(term), job, attachment);
}

void ScorerTable::detach(JobId job, const std::string& attachment) {
  database_.run("DELETE FROM scorers WHERE job = ? AND attachment = ?", job, attachment);
}

void ScorerTable::drop_lapsed_for(Seconds age) {
  database_.run("DELETE FROM scorers WHERE end_time < now_micros() - ?", to_micros(age));
}

void ScorerTable::set_rollouts(JobId job, const v1::Rollouts& rollouts) {
  database_.run(
      "UPDATE scorers SET (rollouts_id, rollouts, ticket, scores) = (?1, ?2, '', NULL) "
      "WHERE job = ?3 AND rollouts_id != ?1",
      rollouts.id(), rollouts, job);
}

void ScorerTable::set_ticket(JobId job, const std::string& ticket) {
  database_.run("UPDATE scorers SET (ticket, taken_time) = (?, now_micros()) WHERE job = ?", ticket,
                job);
}

void ScorerTable::set_scores(JobId job, const v1::Scores& scores) {
  database_.run("UPDATE scorers SET scores = ? WHERE job = ?", scores, job);
}

}  // namespace hone::server
