// The C++ client library.
#pragma once

#include <functional>
#include <stop_token>
#include <string>
#include <tuple>
#include <vector>

#include "common/base/jobs.h"
#include "common/rpc/transfer.h"
#include "hone/v1/access_service.grpc.pb.h"
#include "hone/v1/job_service.grpc.pb.h"

namespace hone::client {

// Where a server is, and what to show it. Several addresses are divided by commas.
struct Endpoint {
  std::string address = rpc::kDefaultAddress;
  rpc::Credentials credentials;

  // From HONE_SERVER, HONE_CREDENTIALS and HONE_TOKEN.
  static Endpoint from_environment();
};

// A file on this machine that a job needs, and its path among the job's inputs.
struct LocalInput {
  fs::path source;
  std::string path;
  // Keeps a file that was made for the job.
  std::shared_ptr<const TemporaryFolder> holder = nullptr;
};

// Calls to one server. Each throws a hone::Error. A job is named `jobs/12`, just `12`, or by its
// `run_name`.
class Client {
 public:
  // A stop makes the call in progress throw Code::kCancelled.
  explicit Client(const Endpoint& endpoint, std::stop_token stop = {});

  // Uploads those inputs that the server does not have yet, then queues the job.
  v1::Job submit(v1::Job job, const std::vector<LocalInput>& inputs,
                 std::string request_id = "") const;
  v1::Job get(const std::string& job) const;
  v1::Job cancel(const std::string& job) const;
  // A job that is training is still RUNNING when this returns, until it has saved.
  v1::Job pause(const std::string& job) const;
  v1::Job resume(const std::string& job) const;
  void remove(const std::string& job) const;
  // Lets those users read the job and use its result, or with `undo` no longer.
  v1::Job share(const std::string& job, const std::vector<std::string>& users,
                bool undo = false) const;
  // Newest first.
  std::vector<v1::Job> jobs(std::size_t limit, const v1::ListJobsRequest& filter = {}) const;
  std::vector<v1::Worker> workers() const;
  v1::Worker drain(const std::string& worker, bool undo = false) const;
  std::vector<v1::Checkpoint> checkpoints(const std::string& job) const;
  v1::Checkpoint checkpoint(const std::string& job, std::int64_t step) const;
  void remove_checkpoint(const std::string& job, std::int64_t step) const;

  // Passes on each event after a sequence number once and in order, across restarts of the server.
  // With `follow` it returns when the job has ended, and otherwise at the log's present end.
  // Returns the job as it then is.
  v1::Job watch(const std::string& job, bool follow,
                const std::function<void(const v1::WatchJobResponse&)>& on_news,
                std::int64_t after_sequence = 0) const;
  // Is the job's scorer until the job ends, across restarts of the server. `on_ready` is called
  // once the server knows. If `score` throws an Error, the job's log gets it, and so does the
  // caller.
  void serve_as_scorer(const std::string& job,
                       const std::function<v1::Scores(const v1::Rollouts&)>& score,
                       const std::function<void()>& on_ready) const;
  // The log so far, with each step once.
  std::vector<v1::Event> history(const std::string& job) const;

  // Passes over the files that the folder already has.
  void download(const Files& files, const fs::path& folder) const;

  // `secret` is to come from make_secret. Only its hash is sent.
  v1::Token create_token(const std::string& user, v1::Token::Role role, const std::string& secret,
                         std::int64_t max_priority = 0) const;
  std::vector<v1::Token> tokens() const;
  v1::Token revoke_token(const std::string& token) const;
  // This client's own; empty on an open server.
  v1::Token caller() const;
  std::vector<v1::User> users(const v1::ListUsersRequest& period = {}) const;
  v1::User limit_user(const std::string& user, std::optional<std::int64_t> max_devices) const;

 private:
  using Jobs = v1::JobService::Stub;
  using Access = v1::AccessService::Stub;
  template <class Stub, class Request, class Response>
  using Method = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);

  template <class Stub, class Request, class Response>
  Response call(Method<Stub, Request, Response> method, const Request& request) const;
  template <class Request>
  v1::Job call_for_job(Method<Jobs, Request, v1::Job> method, const std::string& job) const;
  template <class Item, class Stub, class Request, class Response>
  std::vector<Item> list(Method<Stub, Request, Response> method, Request request,
                         const google::protobuf::RepeatedPtrField<Item>& (Response::*items)() const,
                         std::size_t limit = SIZE_MAX) const;

  rpc::Connection connection_;
  std::stop_token stop_;
  rpc::Transfers transfers_;
};

// From `jobs/12` to `12`, and back.
std::string short_name(const std::string& name);
std::string job_name(const std::string& job);

}  // namespace hone::client
