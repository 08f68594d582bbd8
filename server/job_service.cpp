#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>

#include "common/jobs.h"
#include "hone/v1/job_service.grpc.pb.h"
#include "server/services.h"

namespace hone::server {
namespace {

using grpc::ServerContext;
using grpc::Status;

constexpr int kEventsPerMessage = 256;
// How often a quiet stream looks for a client that has left, or an obstacle that has.
constexpr std::chrono::seconds kQuietLook{1};

// One page of a listing. Its token holds the key of the last item before it.
class Page {
 public:
  template <class Request>
  explicit Page(const Request& request)
      : size_(request.page_size() == 0 ? 100 : std::min(request.page_size(), 1000)) {
    if (size_ < 0) refuse("page_size cannot be negative");
    if (!absl::WebSafeBase64Unescape(request.page_token(), &after_)) refuse_token();
  }

  const std::string& after() const { return after_; }
  std::int64_t after_number(std::int64_t on_first_page) const {
    std::int64_t number = on_first_page;
    if (!after_.empty() && !absl::SimpleAtoi(after_, &number)) refuse_token();
    return number;
  }
  // One more than fits, which tells whether there is a next page.
  int to_fetch() const { return size_ + 1; }

  // Returns the next page's token.
  template <class Item, class Key>
  std::string fill(google::protobuf::RepeatedPtrField<Item>& page, const std::vector<Item>& items,
                   const Key& key_of) const {
    const auto shown = std::min<std::int64_t>(size_, std::ssize(items));
    page.Add(items.begin(), items.begin() + shown);
    if (shown == std::ssize(items)) return "";
    return absl::WebSafeBase64Escape(fmt::to_string(std::invoke(key_of, items[shown - 1])));
  }

 private:
  [[noreturn]] static void refuse_token() { refuse("page_token is not one that this call gave"); }

  int size_;
  std::string after_;
};

void drop_bulk(v1::Job& job) {
  job.clear_inputs();
  job.clear_generation();
}

class JobService final : public v1::JobService::Service {
 public:
  explicit JobService(JobQueue& queue) : queue_(queue) {}

  Status SubmitJob(ServerContext*, const v1::SubmitJobRequest* request, v1::Job* job) override {
    return handle([&] { *job = queue_.submit(*request); });
  }

  Status GetJob(ServerContext*, const v1::GetJobRequest* request, v1::Job* job) override {
    return handle([&] { *job = queue_.get(job_id(request->name())); });
  }

  Status CancelJob(ServerContext*, const v1::CancelJobRequest* request, v1::Job* job) override {
    return handle([&] { *job = queue_.cancel(job_id(request->name())); });
  }

  Status ListJobs(ServerContext*, const v1::ListJobsRequest* request,
                  v1::ListJobsResponse* response) override {
    return handle([&] {
      const Page page(*request);
      std::vector<v1::Job> jobs = queue_.list(page.after_number(INT64_MAX), page.to_fetch());
      for (v1::Job& job : jobs) {
        drop_bulk(job);
        job.clear_result();
      }
      response->set_next_page_token(page.fill(
          *response->mutable_jobs(), jobs, [](const v1::Job& job) { return job_id(job.name()); }));
    });
  }

  Status WatchJob(ServerContext* context, const v1::WatchJobRequest* request,
                  grpc::ServerWriter<v1::WatchJobResponse>* stream) override {
    return handle([&] {
      const JobId id = job_id(request->name());
      Notifier::Subscription news(queue_.notifier(), id);
      std::int64_t cursor = request->after_sequence();
      std::string last_sent;
      while (!context->IsCancelled()) {
        v1::WatchJobResponse response = queue_.read_log(id, cursor, kEventsPerMessage);
        drop_bulk(*response.mutable_job());
        const std::string job = response.job().SerializeAsString();
        const bool changed = std::exchange(last_sent, job) != job;
        if (!response.events().empty()) cursor = response.events().rbegin()->sequence();
        if ((changed || !response.events().empty()) && !stream->Write(response)) break;
        if (response.events_size() == kEventsPerMessage) continue;
        if (request->stop_at_end() || is_final(response.job().state())) return;
        news.wait_for(kQuietLook);
      }
      fail(Code::kCancelled, "the stream was closed");
    });
  }

  Status ListCheckpoints(ServerContext*, const v1::ListCheckpointsRequest* request,
                         v1::ListCheckpointsResponse* response) override {
    return handle([&] {
      const Page page(*request);
      const auto checkpoints =
          queue_.checkpoints(job_id(request->parent()), page.after_number(-1), page.to_fetch());
      response->set_next_page_token(
          page.fill(*response->mutable_checkpoints(), checkpoints, &v1::Checkpoint::step));
    });
  }

  Status GetCheckpoint(ServerContext*, const v1::GetCheckpointRequest* request,
                       v1::Checkpoint* checkpoint) override {
    return handle([&] {
      const std::string& name = request->name();
      const JobId id = job_id(name.substr(0, name.find("/checkpoints/")));
      std::vector<std::int64_t> steps;
      for (const v1::Checkpoint& kept : queue_.checkpoints(id, -1, -1)) {
        if (kept.name() == name) *checkpoint = kept;
        steps.push_back(kept.step());
      }
      if (checkpoint->name().empty()) {
        fail(Code::kNotFound, "there is no {}; the job has the steps [{}]", name,
             fmt::join(steps, ", "));
      }
    });
  }

  Status ListWorkers(ServerContext*, const v1::ListWorkersRequest* request,
                     v1::ListWorkersResponse* response) override {
    return handle([&] {
      const Page page(*request);
      std::vector<v1::Worker> workers = queue_.workers();
      std::erase_if(workers,
                    [&](const v1::Worker& worker) { return worker.name() <= page.after(); });
      response->set_next_page_token(
          page.fill(*response->mutable_workers(), workers, &v1::Worker::name));
    });
  }

 private:
  JobQueue& queue_;
};

}  // namespace

std::unique_ptr<grpc::Service> make_job_service(JobQueue& queue) {
  return std::make_unique<JobService>(queue);
}

}  // namespace hone::server
