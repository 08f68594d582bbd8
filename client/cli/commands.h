// The commands of `hone`. Each prints data on stdout and progress on stderr, and fails by throwing.
#pragma once

#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "client/client.h"
#include "common/hub/upload.h"
#include "common/spec/job_reference.h"

namespace hone::cli {

// The flags of all commands; each reads its own.
struct Options {
  std::stop_token stop;
  std::string server = rpc::kDefaultAddress;
  // Whether a flag or a variable named it.
  bool server_is_named = false;
  std::string credentials;
  bool json = false;
  std::string job;
  // A job file and job keys.
  std::vector<std::string> spec_arguments;

  // As hone-worker's `--device` takes it; empty to choose by the job.
  std::string device;
  int threads = 0;

  std::string request_id;
  std::string reward_command;
  std::string dump_file;
  v1::Check check;
  std::string recipe;
  std::string job_file = "job.yaml";
  std::vector<std::string> axes;
  bool stop_behind = false;
  std::size_t limit = 50;
  v1::ListJobsRequest filter;
  bool follow = false;
  bool all_events = false;
  std::string format;
  std::string output_dir;
  bool overwrite = false;
  std::optional<std::int64_t> step;

  std::vector<std::string> jobs;
  std::string report_file = "hone-report.html";

  // A worker, a token or a user.
  std::string name;
  std::string role = "user";
  std::int64_t max_priority = 0;
  std::optional<std::int64_t> max_devices;
  std::vector<std::string> users;
  v1::ListUsersRequest period;
  bool wait = false;
  bool undo = false;

  std::vector<std::string> prompts;
  std::vector<std::string> images;
  std::string messages_file;
  std::string input;
  v1::Generation generation;

  std::string output;
  v1::Conversion conversion;
};

void run(const Options& options);
void check(const Options& options);
void init(const Options& options);
// The child process of those two.
void serve_dry_runs(const Options& options);
void generate(const Options& options);
void predict(const Options& options);
void export_model(const Options& options);

void submit(const Options& options);
void sweep(const Options& options);
void push(const Options& options);
void list_jobs(const Options& options);
void list_workers(const Options& options);
void list_checkpoints(const Options& options);
void status(const Options& options);
void logs(const Options& options);
void wait(const Options& options);
void score(const Options& options);
void cancel(const Options& options);
void pause(const Options& options);
void resume(const Options& options);
void remove(const Options& options);
void download(const Options& options);
void report(const Options& options);

void drain(const Options& options);
void create_token(const Options& options);
void list_tokens(const Options& options);
void revoke_token(const Options& options);
void list_users(const Options& options);
void limit_user(const Options& options);
void share(const Options& options);
void doctor(const Options& options);
// What the Python client must know as this one does, as JSON.
void print_tables(const Options& options);
// `hone doctor --device`.
void doctor_device(const Options& options);

client::Endpoint endpoint_of(const Options& options);
client::Client connect(const Options& options);
// Parses the job keys, and prints their notices.
v1::Job parse_job(const Options& options);
// For a job that goes to a server.
void warn_of_idle_keys(const v1::JobSpec& spec);
// A mistyped path would otherwise wait for ever for a worker that has it.
void check_remote_folders(const client::Client& client, const v1::JobSpec& spec);
// Of jobs and of folders of results.
void write_report(const Options& options, const std::vector<std::string>& names);
void push_job(const client::Client& client, const spec::JobReference& job,
              const hub::Destination& destination);
void push_result(const fs::path& folder, const hub::Destination& destination);
// Throws unless the job succeeded, with its own reason if it has one.
void require_success(const v1::Job& job);

}  // namespace hone::cli
