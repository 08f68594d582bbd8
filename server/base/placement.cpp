#include "server/base/placement.h"

#include <algorithm>
#include <set>

#include "common/base/error.h"
#include "common/base/files.h"
#include "common/base/jobs.h"
#include "common/spec/resolve.h"

namespace hone::server {
namespace {

std::vector<std::string> read_in_place(const v1::Job& job) {
  std::vector<std::string> paths;
  for (const auto& [key, path] : spec::named_models(job.spec())) {
    if (path.starts_with('/') && !spec::has_input(job, key)) paths.push_back(path);
  }
  return paths;
}

std::string kind_of(const v1::Device& device) {
  return device.id().substr(0, device.id().find(':'));
}

}  // namespace

std::optional<std::string> why_not(const v1::Job& job, const v1::Worker& worker) {
  const v1::JobSpec& spec = job.spec();
  for (const std::string& label : spec.worker_labels()) {
    if (std::count(worker.labels().begin(), worker.labels().end(), label) == 0) {
      return fmt::format("it needs a worker with the label '{}'", label);
    }
  }
  for (const std::string& path : read_in_place(job)) {
    if (!is_within(path, worker.model_root())) {
      return fmt::format("it needs a worker with {} under its --model_root", path);
    }
  }
  return std::nullopt;
}

std::optional<std::string> why_not(const v1::Job& job, const v1::Worker& worker,
                                   const v1::Device& device) {
  if (auto reason = why_not(job, worker)) return reason;
  const std::string& backend = job.spec().backend();
  if (backend != "auto" && backend != kind_of(device)) {
    return fmt::format("backend: {0} needs a {0} device, and {1} is not one", backend, device.id());
  }
  if (auto reason = why_not_in_dtype(job.spec(), device)) return reason;
  return why_too_large(job.summary(), device);
}

std::string pool_of(const v1::Worker& worker, const v1::Device& device) {
  return fmt::format("{} {:?} {}", kind_of(device), device.description(),
                     worker.rank_address().empty() ? worker.name() : "");
}

std::map<std::string, std::int64_t> count_by_pool(const v1::Job& job,
                                                  const std::vector<v1::Worker>& workers) {
  std::map<std::string, std::int64_t> counts;
  for (const v1::Worker& worker : workers) {
    for (const v1::Device& device : worker.devices()) {
      if (!worker.draining() && !why_not(job, worker, device)) ++counts[pool_of(worker, device)];
    }
  }
  return counts;
}

bool is_cpu(const v1::Device& device) { return kind_of(device) == "cpu"; }

bool waits_for_gpu(const v1::Job& job, const std::map<std::string, std::int64_t>& by_pool) {
  return job.spec().backend() == "auto" && std::ranges::any_of(by_pool, [&](const auto& pool) {
           return !pool.first.starts_with("cpu ") && pool.second >= job.spec().num_processes();
         });
}

std::string likeness_of(const v1::Worker& worker, const v1::Device* device) {
  const auto describe = [](const v1::Device& one) {
    return fmt::format(" {} {:?} {} {}", kind_of(one), one.description(), one.memory_bytes(),
                       one.compute_capability());
  };
  std::string likeness = fmt::format("{:?}", worker.model_root());
  for (const std::string& label : worker.labels()) likeness += fmt::format(" {:?}", label);
  if (!device) return likeness;
  likeness += describe(*device) + (worker.rank_address().empty() ? " alone among" : " among");
  for (const v1::Device& other : worker.devices()) likeness += describe(other);
  return likeness;
}

std::int64_t shared_priority(const v1::Job& job) {
  return job.has_max_priority() ? std::min(job.spec().priority(), job.max_priority())
                                : job.spec().priority();
}

std::string needs_of(const v1::Job& job) {
  // The database stores it, and the audit compares it, so it stays the same for a job of format 2.
  std::string needs = fmt::format("{} {}", job.spec().backend(), job.summary().min_device_bytes());
  if (job.summary().has_min_cpu_bytes())
    needs += fmt::format(" cpu {}", job.summary().min_cpu_bytes());
  if (job.summary().has_min_turing_bytes())
    needs += fmt::format(" turing {} {}", job.summary().min_turing_bytes(), job.spec().dtype());
  if (job.spec().num_processes() > 1) needs += fmt::format(" ranks {}", job.spec().num_processes());
  for (const std::string& label : job.spec().worker_labels())
    needs += fmt::format(" label {:?}", label);
  for (const std::string& path : read_in_place(job)) needs += fmt::format(" path {:?}", path);
  if (spec::needs_scorer(job.spec())) needs += " the scorer of " + job.name();
  return needs;
}

std::string find_obstacle(const v1::Job& job, const std::vector<v1::Worker>& workers) {
  const std::int64_t ranks = job.spec().num_processes();
  std::map<std::string, std::int64_t> pools;
  std::int64_t most = 0;
  std::set<std::string> reasons;
  for (const v1::Worker& worker : workers) {
    for (const v1::Device& device : worker.devices()) {
      const auto reason = why_not(job, worker, device);
      if (reason || worker.draining()) {
        reasons.insert(reason.value_or("a worker that could run it is draining"));
        continue;
      }
      most = std::max(most, ++pools[pool_of(worker, device)]);
      if (most == ranks) return "";
    }
  }
  if (most > 0) {
    reasons.insert(
        fmt::format("it needs {} devices of one kind, on one worker or on workers with a "
                    "--rank_address, and the most that suit it are {}",
                    ranks, most));
  }
  return reasons.empty() ? "no worker is connected" : fmt::to_string(fmt::join(reasons, "; "));
}

}  // namespace hone::server
