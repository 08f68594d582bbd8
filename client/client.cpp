#include "client/client.h"

#include <spdlog/spdlog.h>

#include "common/hash.h"
#include "common/text.h"

namespace hone::client {

using namespace std::chrono_literals;

std::string short_name(const std::string& name) { return name.substr(name.rfind('/') + 1); }

std::string job_name(const std::string& job) {
  return job.starts_with("jobs/") ? job : "jobs/" + job;
}

// A wrong address fails soon; a transfer that is under way waits out a restart.
Client::Client(const std::string& address, std::stop_token stop)
    : connection_(address, 3s),
      stop_(std::move(stop)),
      transfers_(connection_.with_patience(5min)),
      stub_(v1::JobService::NewStub(connection_.channel())) {}

v1::Job Client::submit(v1::Job job, const std::vector<LocalInput>& inputs,
                       std::string request_id) const {
  // Finds out that there is no server before a model is hashed.
  jobs(1);
  for (const LocalInput& input : inputs) {
    const v1::File& file = *job.add_inputs() = rpc::describe_file(input.source, input.path, stop_);
    if (transfers_.upload(input.source, file, stop_) && file.size_bytes() > 1 << 20) {
      spdlog::info("uploaded {} ({})", input.source.string(), format_bytes(file.size_bytes()));
    }
  }
  v1::SubmitJobRequest request;
  *request.mutable_job() = std::move(job);
  request.set_request_id(request_id.empty() ? random_id() : std::move(request_id));
  return call(&Stub::SubmitJob, request);
}

v1::Job Client::get(const std::string& job) const {
  v1::GetJobRequest request;
  request.set_name(job_name(job));
  return call(&Stub::GetJob, request);
}

v1::Job Client::cancel(const std::string& job) const {
  v1::CancelJobRequest request;
  request.set_name(job_name(job));
  return call(&Stub::CancelJob, request);
}

template <class Item, class Request, class Response>
std::vector<Item> Client::list(
    grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*), Request request,
    const google::protobuf::RepeatedPtrField<Item>& (Response::*items)() const,
    std::size_t limit) const {
  std::vector<Item> all;
  do {
    request.set_page_size(static_cast<int>(std::min<std::size_t>(limit - all.size(), 1000)));
    const Response page = call(method, request);
    all.insert(all.end(), (page.*items)().begin(), (page.*items)().end());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty() && all.size() < limit);
  return all;
}

std::vector<v1::Job> Client::jobs(std::size_t limit) const {
  return list<v1::Job>(&Stub::ListJobs, v1::ListJobsRequest(), &v1::ListJobsResponse::jobs, limit);
}

std::vector<v1::Worker> Client::workers() const {
  return list<v1::Worker>(&Stub::ListWorkers, v1::ListWorkersRequest(),
                          &v1::ListWorkersResponse::workers);
}

std::vector<v1::Checkpoint> Client::checkpoints(const std::string& job) const {
  v1::ListCheckpointsRequest request;
  request.set_parent(job_name(job));
  return list<v1::Checkpoint>(&Stub::ListCheckpoints, request,
                              &v1::ListCheckpointsResponse::checkpoints);
}

v1::Checkpoint Client::checkpoint(const std::string& job, std::int64_t step) const {
  v1::GetCheckpointRequest request;
  request.set_name(fmt::format("{}/checkpoints/{}", job_name(job), step));
  return call(&Stub::GetCheckpoint, request);
}

v1::Job Client::watch(const std::string& job, bool follow,
                      const std::function<void(const v1::WatchJobResponse&)>& on_news) const {
  v1::Job latest = get(job);
  v1::WatchJobRequest request;
  request.set_name(latest.name());
  request.set_stop_at_end(!follow);
  const auto attempt = [&](grpc::ClientContext& context, const auto& progressed) {
    const auto stream = stub_->WatchJob(&context, request);
    for (v1::WatchJobResponse news; stream->Read(&news); progressed()) {
      if (!news.events().empty()) request.set_after_sequence(news.events().rbegin()->sequence());
      latest = news.job();
      on_news(news);
    }
    return stream->Finish();
  };
  connection_.with_patience(std::nullopt).repeat(attempt, stop_);
  return latest;
}

void Client::download(const Files& files, const fs::path& folder) const {
  for (const v1::File& file : files) {
    transfers_.download(file, folder / checked_relative(file.path()), stop_);
  }
}

}  // namespace hone::client
