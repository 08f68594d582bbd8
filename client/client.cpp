#include "client/client.h"

#include <spdlog/spdlog.h>

#include "common/base/hash.h"
#include "common/base/json.h"
#include "common/base/limits.h"
#include "common/base/text.h"

namespace hone::client {

using namespace std::chrono_literals;

namespace {

std::string in_collection(const std::string& collection, const std::string& name) {
  return name.starts_with(collection) ? name : collection + name;
}

}  // namespace

std::string short_name(const std::string& name) { return name.substr(name.rfind('/') + 1); }

std::string job_name(const std::string& job) {
  return in_collection(
      "jobs/", checked_utf8(job.starts_with("job:") ? job.substr(4) : job, "the job's name"));
}

Endpoint Endpoint::from_environment() {
  return {environment("HONE_SERVER").value_or(rpc::kDefaultAddress),
          rpc::Credentials::read(environment("HONE_CREDENTIALS").value_or(""))};
}

// A wrong address fails soon; a transfer that is under way waits out a restart.
Client::Client(const Endpoint& endpoint, std::stop_token stop)
    : connection_(endpoint.address, endpoint.credentials, 3s),
      stop_(std::move(stop)),
      transfers_(connection_.with_patience(5min)) {}

template <class Stub, class Request, class Response>
Response Client::call(Method<Stub, Request, Response> method, const Request& request) const {
  return connection_.call(method, request, stop_);
}

template <class Request>
v1::Job Client::call_for_job(Method<Jobs, Request, v1::Job> method, const std::string& job) const {
  Request request;
  request.set_name(job_name(job));
  return call(method, request);
}

v1::Job Client::submit(v1::Job job, const std::vector<LocalInput>& inputs,
                       std::string request_id) const {
  // Finds out that there is no server before a model is hashed.
  caller();
  if (job.ByteSizeLong() > limits::kRequestBytes) {
    refuse("a job with its prompts may have {}", format_bytes(limits::kRequestBytes));
  }
  for (const LocalInput& input : inputs) {
    const v1::File& file = *job.add_inputs() = describe_file(input.source, input.path, stop_);
    if (transfers_.upload(input.source, file, stop_) && file.size_bytes() > 1 << 20) {
      spdlog::info("uploaded {} ({})", input.source.string(), format_bytes(file.size_bytes()));
    }
  }
  v1::SubmitJobRequest request;
  *request.mutable_job() = std::move(job);
  request.set_request_id(request_id.empty() ? random_id() : std::move(request_id));
  return call(&Jobs::SubmitJob, request);
}

v1::Job Client::get(const std::string& job) const { return call_for_job(&Jobs::GetJob, job); }
v1::Job Client::cancel(const std::string& job) const { return call_for_job(&Jobs::CancelJob, job); }
v1::Job Client::pause(const std::string& job) const { return call_for_job(&Jobs::PauseJob, job); }
v1::Job Client::resume(const std::string& job) const { return call_for_job(&Jobs::ResumeJob, job); }

void Client::remove(const std::string& job) const {
  v1::DeleteJobRequest request;
  request.set_name(get(job).name());
  request.set_allow_missing(true);
  call(&Jobs::DeleteJob, request);
}

v1::Job Client::share(const std::string& job, const std::vector<std::string>& users,
                      bool undo) const {
  v1::ShareJobRequest request;
  request.set_name(job_name(job));
  for (const std::string& user : users) {
    *(undo ? request.add_remove_readers() : request.add_add_readers()) =
        checked_utf8(user, "a user's name");
  }
  return call(&Jobs::ShareJob, request);
}

v1::Worker Client::drain(const std::string& worker, bool undo) const {
  v1::DrainWorkerRequest request;
  request.set_name(in_collection("workers/", worker));
  request.set_undo(undo);
  return call(&Jobs::DrainWorker, request);
}

template <class Item, class Stub, class Request, class Response>
std::vector<Item> Client::list(Method<Stub, Request, Response> method, Request request,
                               const google::protobuf::RepeatedPtrField<Item>& (Response::*items)()
                                   const,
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

std::vector<v1::Job> Client::jobs(std::size_t limit, const v1::ListJobsRequest& filter) const {
  return list<v1::Job>(&Jobs::ListJobs, filter, &v1::ListJobsResponse::jobs, limit);
}

std::vector<v1::Worker> Client::workers() const {
  return list<v1::Worker>(&Jobs::ListWorkers, v1::ListWorkersRequest(),
                          &v1::ListWorkersResponse::workers);
}

std::vector<v1::Checkpoint> Client::checkpoints(const std::string& job) const {
  v1::ListCheckpointsRequest request;
  request.set_parent(job_name(job));
  return list<v1::Checkpoint>(&Jobs::ListCheckpoints, request,
                              &v1::ListCheckpointsResponse::checkpoints);
}

v1::Checkpoint Client::checkpoint(const std::string& job, std::int64_t step) const {
  v1::GetCheckpointRequest request;
  request.set_name(fmt::format("{}/checkpoints/{}", job_name(job), step));
  return call(&Jobs::GetCheckpoint, request);
}

void Client::remove_checkpoint(const std::string& job, std::int64_t step) const {
  v1::DeleteCheckpointRequest request;
  request.set_name(fmt::format("{}/checkpoints/{}", job_name(job), step));
  call(&Jobs::DeleteCheckpoint, request);
}

v1::Job Client::watch(const std::string& job, bool follow,
                      const std::function<void(const v1::WatchJobResponse&)>& on_news,
                      std::int64_t after_sequence) const {
  v1::Job latest = get(job);
  v1::WatchJobRequest request;
  request.set_name(latest.name());
  request.set_after_sequence(after_sequence);
  request.set_stop_at_end(!follow);
  const auto run = [&](rpc::Connection::Attempt& attempt) {
    auto& stub = attempt.stubs.get<Jobs>();
    const auto stream = stub.WatchJob(&attempt.context, request);
    for (v1::WatchJobResponse news; stream->Read(&news); attempt.progressed()) {
      if (!news.events().empty()) request.set_after_sequence(news.events().rbegin()->sequence());
      latest = news.job();
      on_news(news);
    }
    return stream->Finish();
  };
  connection_.with_patience(std::nullopt).repeat(run, stop_);
  return latest;
}

void Client::serve_as_scorer(const std::string& job,
                             const std::function<v1::Scores(const v1::Rollouts&)>& score,
                             const std::function<void()>& on_ready) const {
  const rpc::Connection patient = connection_.with_patience(std::nullopt);
  v1::WatchRolloutsRequest request;
  request.set_name(job_name(job));
  const auto answer = [&](const v1::Rollouts& rollouts) {
    v1::SubmitScoresRequest reply;
    reply.set_name(request.name());
    try {
      *reply.mutable_scores() = score(rollouts);
    } catch (const Error& error) {
      if (error.code() == Code::kCancelled) throw;
      reply.set_failure(as_valid_utf8(error.what()));
    }
    reply.mutable_scores()->set_rollouts_id(rollouts.id());
    patient.call(&Jobs::SubmitScores, reply, stop_);
    if (!reply.failure().empty())
      fail(Code::kFailedPrecondition, "the scorer failed: {}", reply.failure());
  };
  bool is_ready = false;
  patient.repeat(
      [&](rpc::Connection::Attempt& attempt) {
        auto& stub = attempt.stubs.get<Jobs>();
        const auto stream = stub.WatchRollouts(&attempt.context, request);
        for (v1::WatchRolloutsResponse news; stream->Read(&news); attempt.progressed()) {
          if (!std::exchange(is_ready, true)) on_ready();
          if (news.has_rollouts()) answer(news.rollouts());
        }
        return stream->Finish();
      },
      stop_);
}

std::vector<v1::Event> Client::history(const std::string& job) const {
  std::vector<v1::Event> events;
  watch(job, false, [&](const v1::WatchJobResponse& news) {
    events.insert(events.end(), news.events().begin(), news.events().end());
  });
  drop_superseded(events);
  return events;
}

void Client::download(const Files& files, const fs::path& folder) const {
  for (const v1::File& file : files) {
    const fs::path local = folder / checked_relative(file.path());
    if (!has_content(local, file, stop_)) transfers_.download(file, local, stop_);
  }
}

v1::Token Client::create_token(const std::string& user, v1::Token::Role role,
                               const std::string& secret, std::int64_t max_priority) const {
  v1::CreateTokenRequest request;
  request.mutable_token()->set_max_priority(max_priority);
  request.mutable_token()->set_user(user);
  request.mutable_token()->set_role(role);
  request.set_secret_sha256(sha256(secret));
  return call(&Access::CreateToken, request);
}

std::vector<v1::Token> Client::tokens() const {
  return list<v1::Token>(&Access::ListTokens, v1::ListTokensRequest(),
                         &v1::ListTokensResponse::tokens);
}

v1::Token Client::revoke_token(const std::string& token) const {
  v1::RevokeTokenRequest request;
  request.set_name(in_collection("tokens/", token));
  return call(&Access::RevokeToken, request);
}

std::vector<v1::User> Client::users(const v1::ListUsersRequest& period) const {
  return list<v1::User>(&Access::ListUsers, period, &v1::ListUsersResponse::users);
}

v1::User Client::limit_user(const std::string& user,
                            std::optional<std::int64_t> max_devices) const {
  v1::LimitUserRequest request;
  request.set_name(in_collection("users/", checked_utf8(user, "a user's name")));
  if (max_devices) request.set_max_devices(*max_devices);
  return call(&Access::LimitUser, request);
}

v1::Token Client::caller() const { return call(&Access::GetCaller, v1::GetCallerRequest()); }

}  // namespace hone::client
