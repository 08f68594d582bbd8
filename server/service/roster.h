#pragma once

#include <mutex>
#include <unordered_map>

#include "server/base/placement.h"

namespace hone::server {

// The workers at one moment, and what placement.h says of them. Each answer takes a look at every
// device, so it is kept for the next job of that kind. Safe to share between threads.
class Roster {
 public:
  struct Verdict {
    std::string obstacle;
    std::map<std::string, std::int64_t> devices_by_pool;
    bool waits_for_gpu;

    std::int64_t devices_in(const std::string& pool) const;
  };

  explicit Roster(std::vector<v1::Worker> all) : workers(std::move(all)) {}

  std::shared_ptr<const Verdict> judge(const v1::Job& job) const;

  // By name. Their jobs and readings are not up to date.
  const std::vector<v1::Worker> workers;

 private:
  mutable std::mutex mutex_;
  mutable std::unordered_map<std::string, std::shared_ptr<const Verdict>> verdicts_;
};

}  // namespace hone::server
