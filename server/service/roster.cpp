#include "server/service/roster.h"

#include <fmt/format.h>

namespace hone::server {

std::int64_t Roster::Verdict::devices_in(const std::string& pool) const {
  const auto found = devices_by_pool.find(pool);
  return found == devices_by_pool.end() ? 0 : found->second;
}

std::shared_ptr<const Roster::Verdict> Roster::judge(const v1::Job& job) const {
  constexpr std::size_t kMostKept = 4096;
  // An obstacle's text also draws on these two.
  const std::string kind = fmt::format("{}\n{}\n{}", needs_of(job), job.spec().dtype(),
                                       job.summary().SerializeAsString());
  std::unique_lock lock(mutex_);
  if (const auto known = verdicts_.find(kind); known != verdicts_.end()) return known->second;
  lock.unlock();
  Verdict verdict{find_obstacle(job, workers), count_by_pool(job, workers)};
  verdict.waits_for_gpu = server::waits_for_gpu(job, verdict.devices_by_pool);
  lock.lock();
  if (verdicts_.size() >= kMostKept) verdicts_.clear();
  return verdicts_[kind] = std::make_shared<Verdict>(std::move(verdict));
}

}  // namespace hone::server
