// The commands that show what a server holds.
#include <absl/strings/ascii.h>

#include "client/cli/commands.h"
#include "client/cli/present.h"
#include "common/base/text.h"
#include "common/spec/data_parts.h"

namespace hone::cli {
namespace {

using client::short_name;
using Row = std::vector<std::string>;

template <class Item, class ToJson, class ToRow>
void print_list(const Options& options, const std::vector<Item>& items, const ToJson& json_of,
                const Row& heading, const ToRow& row_of) {
  Json json = Json::array();
  Table table = {heading};
  for (const Item& item : items) {
    json.push_back(json_of(item));
    table.push_back(row_of(item));
  }
  options.json ? print_json(json) : print_table(table);
}

std::string progress_of(const v1::Job& job) {
  const std::int64_t total = job.summary().total_steps();
  return total > 0 ? fmt::format("{}/{}", job.step(), total) : "";
}

// For training, its method.
std::string kind_of(const v1::Job& job) {
  return job.kind() == v1::Job::TRAIN ? job.spec().method()
                                      : absl::AsciiStrToLower(v1::Job::Kind_Name(job.kind()));
}

std::string latest(const v1::Job& job, const std::string& metric) {
  return job.metrics().contains(metric) ? fmt::format("{:.4f}", job.metrics().at(metric)) : "";
}

std::string validation_loss_of(const v1::Job& job) {
  const std::vector<spec::DataPart> sets = spec::validation_parts(job.spec());
  return sets.empty() ? "" : latest(job, sets.front().prefix + "loss");
}

}  // namespace

void list_jobs(const Options& options) {
  const std::size_t limit = options.limit == 0 ? SIZE_MAX : options.limit;
  print_list(options, connect(options).jobs(limit, options.filter), job_to_json,
             {"ID", "STATE", "STEP", "KIND", "LOSS", "EVAL LOSS", "PRIORITY", "SUBMITTED", "USER",
              "MODEL", "NAME"},
             [](const v1::Job& job) -> Row {
               return {short_name(job.name()),
                       v1::Job::State_Name(job.state()),
                       progress_of(job),
                       kind_of(job),
                       latest(job, "loss"),
                       validation_loss_of(job),
                       std::to_string(job.spec().priority()),
                       format_time(job.create_time()),
                       job.owner(),
                       job.spec().model_name_or_path(),
                       job.spec().run_name()};
             });
}

void list_workers(const Options& options) {
  print_list(
      options, connect(options).workers(), to_json, {"NAME", "DEVICES", "LABELS", "JOBS", ""},
      [](const v1::Worker& worker) -> Row {
        Row devices;
        for (const v1::Device& device : worker.devices()) {
          devices.push_back(fmt::format("{} ({}{}{})", device.id(), device.description(),
                                        device.description().empty() ? "" : ", ",
                                        format_bytes(device.memory_bytes())));
        }
        Row jobs;
        for (const std::string& job : worker.jobs()) jobs.push_back(short_name(job));
        const auto joined = [](const auto& all) { return fmt::to_string(fmt::join(all, ", ")); };
        return {short_name(worker.name()), joined(devices), joined(worker.labels()), joined(jobs),
                worker.draining() ? (jobs.empty() ? "drained" : "draining") : ""};
      });
}

void list_checkpoints(const Options& options) {
  const auto checkpoints = connect(options).checkpoints(options.job);
  print_list(options, checkpoints, to_json, {"STEP", "SIZE"},
             [&](const v1::Checkpoint& checkpoint) -> Row {
               const bool best = checkpoint.step() == checkpoints.back().best_step();
               return {std::to_string(checkpoint.step()),
                       format_bytes(total_bytes(checkpoint.files())),
                       best ? "best" : (checkpoint.interim() ? "interim" : "")};
             });
}

void list_tokens(const Options& options) {
  print_list(options, connect(options).tokens(), to_json,
             {"ID", "USER", "ROLE", "CREATED", "REVOKED", "MAX PRIORITY"},
             [](const v1::Token& token) -> Row {
               return {short_name(token.name()),
                       token.user(),
                       absl::AsciiStrToLower(v1::Token::Role_Name(token.role())),
                       format_time(token.create_time()),
                       token.has_revoke_time() ? format_time(token.revoke_time()) : "",
                       token.role() == v1::Token::USER ? std::to_string(token.max_priority()) : ""};
             });
}

void list_users(const Options& options) {
  print_list(options, connect(options).users(options.period), to_json,
             {"USER", "DEVICES", "MAX DEVICES", "DEVICE HOURS", "STORED"},
             [](const v1::User& user) -> Row {
               return {short_name(user.name()), std::to_string(user.devices()),
                       user.has_max_devices() ? std::to_string(user.max_devices()) : "",
                       fmt::format("{:.2f}", user.device_hours()),
                       format_bytes(user.stored_bytes())};
             });
}

void status(const Options& options) {
  const v1::Job job = connect(options).get(options.job);
  if (options.json) {
    print_json(job_to_json(job));
    return;
  }
  const v1::Interruption& last = job.last_interruption();
  Table rows = {{"job", short_name(job.name())},
                {"name", job.spec().run_name()},
                {"state", v1::Job::State_Name(job.state())},
                {"reason", job.state_reason()},
                {"waiting", job.waiting_reason()},
                {"stopping", job.stopping() ? "saving, as it is " + describe(job.stopping()) : ""},
                {"interrupted",
                 job.has_last_interruption() ? describe(last.cause()) + ": " + last.reason() : ""},
                {"crashes", job.crashes() > 0 ? std::to_string(job.crashes()) : ""},
                {"user", job.owner()},
                {"shared with", fmt::to_string(fmt::join(job.readers(), ", "))},
                {"step", progress_of(job)},
                {"attempt", job.attempt() > 0 ? std::to_string(job.attempt()) : ""},
                {"model", job.spec().model_name_or_path()},
                {"began from", job.lineage().empty() ? "" : job.lineage(0).reference()},
                {"loss", latest(job, "loss")},
                {"eval loss", validation_loss_of(job)},
                {"worker", short_name(job.worker())},
                {"submitted", format_time(job.create_time())},
                {"started", job.has_start_time() ? format_time(job.start_time()) : ""},
                {"ended", job.has_end_time() ? format_time(job.end_time()) : ""}};
  std::erase_if(rows, [](const Row& row) { return row.back().empty(); });
  print_table(rows);
}

}  // namespace hone::cli
