#include <set>

#include "common/base/at_once.h"
#include "common/base/error.h"
#include "common/base/hash.h"
#include "common/spec/resolve.h"
#include "server/admin/admin.h"
#include "server/base/placement.h"
#include "server/service/ancestors.h"
#include "server/service/sweeper.h"
#include "server/store/checks.h"

namespace hone::server {
namespace {

class Audit {
 public:
  explicit Audit(Tables& tables) : tables_(tables), findings_(check_tables(tables)) {}

  std::vector<std::string> run() {
    check_jobs();
    return findings_;
  }

 private:
  template <class... Args>
  void note(fmt::format_string<Args...> format, Args&&... args) {
    findings_.push_back(fmt::format(format, std::forward<Args>(args)...));
  }

  void check_jobs() {
    for (const JobId id : tables_.jobs.ids()) {
      const JobRecord record = *tables_.jobs.find(id);
      if (record.damaged()) {
        note("job {}: its columns differ from its record, or that is damaged", id);
        continue;
      }
      check_state(id, record);
      check_log(id, record.job());
      check_files(id, record);
    }
  }

  void check_state(JobId id, const JobRecord& record) {
    const v1::Job& job = record.job();
    const bool is_leased = !record.lease_id().empty();
    if (job.state() != v1::Job::PREPARING && is_leased != (job.state() == v1::Job::RUNNING)) {
      note("job {} is {} {} a lease", id, v1::Job::State_Name(job.state()),
           is_leased ? "with" : "without");
    }
    if (!columns_agree(tables_, record)) note("job {}: its columns differ from its record", id);
  }

  void check_log(JobId id, const v1::Job& job) {
    std::vector<v1::Event> events;
    v1::Job::State state = v1::Job::STATE_UNSPECIFIED;
    tables_.jobs.read_events(id, 0, [&](v1::Event event) {
      if (event.message().text() == kDamagedEvent)
        note("job {}: entry {} of its log is damaged", id, event.sequence());
      if (event.has_state_change()) state = event.state_change().state();
      events.push_back(std::move(event));
      return true;
    });
    if (events.empty() || events.back().sequence() != std::ssize(events))
      note("job {}: its log has a gap", id);
    if (state != job.state()) note("job {}: its log ends in another state", id);

    drop_superseded(events);
    std::int64_t step = INT64_MIN;
    for (const v1::Event& event : events) {
      if (!event.has_metrics()) continue;
      if (event.metrics().step() <= step)
        note("job {}: step {} is recorded twice", id, event.metrics().step());
      step = event.metrics().step();
    }
  }

  void check_files(JobId id, const JobRecord& record) {
    if (count_checkpoints(tables_, id) != std::ssize(tables_.jobs.checkpoints(id)))
      note("job {}: the record of a checkpoint is damaged", id);
    std::set<std::pair<std::string, std::string>> needed;
    const auto add = [&](const std::string& part, const Files& files) {
      for (const v1::File& file : files) needed.emplace(part, file.sha256());
    };
    add(part::kInputs, record.job().inputs());
    add(part::kPrepared, record.prepared());
    if (!record.job().readers().empty())
      add(part::kBase, inputs_under(record.job(), spec::kModelKey));
    add(part::kResult, record.job().result());
    for (const v1::Checkpoint& checkpoint : tables_.jobs.checkpoints(id)) {
      add(part::checkpoint(checkpoint.step()), checkpoint.files());
    }
    auto held = references_of(tables_, id);
    std::erase_if(held, [&](const auto& reference) {
      return reference.first == part::kGuests ||
             (reference.first == part::kUploaded && !record.lease_id().empty());
    });
    if (needed != held) note("job {} does not hold exactly the blobs of its files", id);
  }

  Tables& tables_;
  std::vector<std::string> findings_;
};

}  // namespace

std::vector<std::string> audit(const Location& location) {
  const Engines engines(location);
  const auto keeps_blobs = engines.store->keep_blobs();
  std::vector<std::string> findings;
  const std::vector<std::string> held = engines.store->read([&](Tables& tables) {
    findings = Audit(tables).run();
    return tables.references.all_in_use();
  });
  warn_of_unknown_blobs(*engines.store, *engines.blobs);
  std::vector<char> is_whole(held.size());
  for_each_at_once(std::ssize(held), 4, [&](std::int64_t at) {
    is_whole[at] = engines.blobs->is_whole(held[at]) ? 1 : 0;
  });
  for (std::size_t at = 0; at < held.size(); ++at) {
    if (is_whole[at] == 0)
      findings.push_back(engines.blobs->place_of(held[at]) + " is damaged or missing");
  }
  return findings;
}

}  // namespace hone::server
