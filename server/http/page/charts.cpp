#include <absl/strings/str_split.h>

#include <list>

#include "common/base/stopwatch.h"
#include "common/report/chart.h"
#include "server/http/page/routes.h"
#include "server/http/parameters.h"
#include "server/service/job_queue.h"

namespace hone::server::http {
namespace {

constexpr std::size_t kMostLines = 12;

// The curves of the jobs that were looked at last, so that each event is read only once. Safe to
// share between threads.
class CurveCache {
 public:
  // Reads on in the job's log for a short time, and says whether that reached its end.
  std::pair<report::Curves, bool> read(const JobQueue& queue, const v1::Job& job, double seconds) {
    const std::shared_ptr<Entry> entry = entry_of(job);
    const std::lock_guard lock(entry->mutex);
    const Stopwatch watch;
    const bool is_whole = queue.read_all(entry->id, entry->sequence, [&](const v1::Event& event) {
      entry->curves.add(event);
      entry->sequence = event.sequence();
      return watch.seconds() < seconds;
    });
    return {entry->curves, is_whole};
  }

 private:
  struct Entry {
    Entry(JobId job, const v1::JobSpec& keys) : id(job), curves(keys) {}

    JobId id;
    report::Curves curves;
    std::int64_t sequence = 0;
    std::mutex mutex;
  };

  std::shared_ptr<Entry> entry_of(const v1::Job& job) {
    constexpr std::size_t kMostJobs = 128;
    const JobId id = job_id(job.name());
    const std::lock_guard lock(mutex_);
    const auto known = std::ranges::find(entries_, id, &Entry::id);
    if (known != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, known);
    } else {
      entries_.push_front(std::make_shared<Entry>(id, job.spec()));
    }
    if (entries_.size() > kMostJobs) entries_.pop_back();
    return entries_.front();
  }

  std::mutex mutex_;
  std::list<std::shared_ptr<Entry>> entries_;
};

Response draw_jobs(CurveCache& cache, const Request& request) {
  constexpr double kSecondsToRead = 0.25;
  Parameters query = Parameters::of_text(request.head.query);
  const std::vector<std::string> ids = absl::StrSplit(query.required_text("jobs"), ',');
  if (ids.size() > kMostLines) refuse("at most {} jobs can be compared", kMostLines);
  const JobQueue queue(request.call().server, request.call().caller);
  std::list<report::Curves> curves;
  std::vector<report::Line> lines;
  bool is_whole = true;
  for (const std::string& id : ids) {
    auto [own, has_all] = cache.read(queue, queue.get(number_in(id, "")),
                                     kSecondsToRead / static_cast<double>(ids.size()));
    is_whole &= has_all;
    lines.push_back({"job " + id, &curves.emplace_back(std::move(own))});
  }
  Response response("text/html; charset=utf-8", report::draw_charts(lines).markup());
  if (!is_whole) response.headers["X-Partial"] = "true";
  return response;
}

}  // namespace

std::vector<Route> chart_routes() {
  return {
      {"GET", "/api/charts", "GetJob", [cache = std::make_shared<CurveCache>()](Request& request) {
         return draw_jobs(*cache, request);
       }}};
}

}  // namespace hone::server::http
