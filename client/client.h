// The C++ client library.
#pragma once

#include <functional>
#include <stop_token>
#include <string>
#include <vector>

#include "common/rpc/transfer.h"
#include "hone/v1/job_service.grpc.pb.h"

namespace hone::client {

using Files = google::protobuf::RepeatedPtrField<v1::File>;

// A file on this machine that a job needs, and its path among the job's inputs.
struct LocalInput {
  fs::path source;
  std::string path;
};

// Calls to one server. Each throws a hone::Error. A job is named `jobs/12`, or just `12`.
class Client {
 public:
  // A stop makes the call in progress throw Code::kCancelled.
  Client(const std::string& address, std::stop_token stop);

  // Uploads those inputs that the server does not have yet, then queues the job.
  v1::Job submit(v1::Job job, const std::vector<LocalInput>& inputs,
                 std::string request_id = "") const;
  v1::Job get(const std::string& job) const;
  v1::Job cancel(const std::string& job) const;
  // Newest first.
  std::vector<v1::Job> jobs(std::size_t limit) const;
  std::vector<v1::Worker> workers() const;
  std::vector<v1::Checkpoint> checkpoints(const std::string& job) const;
  v1::Checkpoint checkpoint(const std::string& job, std::int64_t step) const;

  // Passes on each event once and in order, across restarts of the server. With `follow` it returns
  // when the job has ended, and otherwise at the log's present end. Returns the job as it then is.
  v1::Job watch(const std::string& job, bool follow,
                const std::function<void(const v1::WatchJobResponse&)>& on_news) const;

  void download(const Files& files, const fs::path& folder) const;

 private:
  using Stub = v1::JobService::Stub;

  template <class Request, class Response>
  Response call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                const Request& request) const {
    return connection_.call(*stub_, method, request, stop_);
  }
  template <class Item, class Request, class Response>
  std::vector<Item> list(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                      Response*),
                         Request request,
                         const google::protobuf::RepeatedPtrField<Item>& (Response::*items)() const,
                         std::size_t limit = SIZE_MAX) const;

  rpc::Connection connection_;
  std::stop_token stop_;
  rpc::Transfers transfers_;
  std::unique_ptr<Stub> stub_;
};

// From `jobs/12` to `12`, and back.
std::string short_name(const std::string& name);
std::string job_name(const std::string& job);

}  // namespace hone::client
