#include "client/mlflow.h"

#include <spdlog/spdlog.h>

#include <cmath>

#include "client/client.h"
#include "client/figures.h"
#include "common/base/proto_json.h"
#include "common/base/text.h"
#include "common/net/http.h"
#include "common/spec/keys.h"
#include "common/spec/resolve.h"

namespace hone::client {
namespace {

constexpr const char* kJobTag = "hone.job";
constexpr const char* kSequenceTag = "hone.sequence";
// MLflow's limits on one call, with room for the metrics of one more event.
constexpr std::size_t kMostMetrics = 500;
constexpr std::size_t kMostParams = 100;
constexpr double kSecondsBetweenTries = 30;

std::int64_t milliseconds_of(const google::protobuf::Timestamp& time) {
  return std::llround(1000 * seconds_of(time));
}

Json keyed(const std::string& key, const std::string& value) {
  return {{"key", key}, {"value", value}};
}

// A reward command may hold a secret.
std::vector<Json> params_of(const v1::JobSpec& spec) {
  std::vector<Json> params;
  for (const spec::Field* field : spec::all_fields()) {
    if ((!spec::is_set(spec, *field) && !field->has_default_value()) ||
        field->name() == "reward_command")
      continue;
    const Json value = field_to_json(spec, field);
    params.push_back(
        keyed(field->name(),
              fmt::format("{:.250}", value.is_string() ? value.get<std::string>() : value.dump())));
  }
  return params;
}

}  // namespace

Json MlflowRun::call(const std::string& method, const Json& body) const {
  std::string server = environment("MLFLOW_TRACKING_URI").value_or("");
  if (!server.starts_with("http://") && !server.starts_with("https://"))
    refuse("MLFLOW_TRACKING_URI must be the http:// or https:// address of a server");
  std::string login = net::take_login(server);
  if (const auto user = environment("MLFLOW_TRACKING_USERNAME"))
    login = net::url_escape(*user) + ":" +
            net::url_escape(environment("MLFLOW_TRACKING_PASSWORD").value_or(""));
  if (server.ends_with('/')) server.pop_back();
  const std::string text = body.dump();
  const net::Response response =
      net::send({.url = server + "/api/2.0/mlflow/" + method,
                 .token = environment("MLFLOW_TRACKING_TOKEN").value_or(""),
                 .login = login,
                 .method = body.is_null() ? "" : "POST",
                 .body = text,
                 .headers = {"Content-Type: application/json"}},
                stop_);
  if (response.status / 100 == 2) return parse_object(response.body, server);
  fail(response.status == 404 ? Code::kNotFound : Code::kUnavailable,
       "{} answered HTTP {}: {:.300}", server, response.status, without_controls(response.body));
}

std::string MlflowRun::find_experiment() const {
  const auto name = environment("MLFLOW_EXPERIMENT_NAME");
  if (!name) return environment("MLFLOW_EXPERIMENT_ID").value_or("0");
  try {
    return call("experiments/get-by-name?experiment_name=" + net::url_escape(*name))
        .at("experiment")
        .at("experiment_id");
  } catch (const Error& error) {
    if (error.code() != Code::kNotFound) throw;
    return call("experiments/create", {{"name", *name}}).at("experiment_id");
  }
}

void MlflowRun::open(const v1::Job& job) {
  const std::string experiment = find_experiment();
  const std::string identity =
      fmt::format("{} of {}", job.name(), milliseconds_of(job.create_time()));
  Json run = call("runs/search", {{"experiment_ids", Json::array({experiment})},
                                  {"filter", fmt::format("tags.`{}` = '{}'", kJobTag, identity)}})
                 .value("runs", Json::array())[0];
  if (run.is_null()) {
    Json tags = Json::array({keyed(kJobTag, identity)});
    const Json own = parse_object(environment("MLFLOW_TAGS").value_or("{}"), "MLFLOW_TAGS");
    for (const auto& [key, value] : own.items())
      tags.push_back(keyed(key, value.is_string() ? value.get<std::string>() : value.dump()));
    run = call("runs/create",
               {{"experiment_id", experiment},
                {"start_time", milliseconds_of(job.create_time())},
                {"tags", tags},
                {"run_name", job.spec().has_run_name() ? job.spec().run_name()
                                                       : "job " + short_name(job.name())}})
              .at("run");
  }
  for (const Json& tag : run["data"]["tags"]) {
    if (tag.at("key") == kSequenceTag)
      sequence_ = parse_json(tag.at("value").get<std::string>(), kSequenceTag);
  }
  const std::string id = run["info"].at("run_id");
  const std::vector<Json> params = params_of(job.spec());
  for (std::size_t at = 0; at < params.size(); at += kMostParams)
    call("runs/log-batch",
         {{"run_id", id},
          {"params", std::vector(params.begin() + at,
                                 params.begin() + std::min(at + kMostParams, params.size()))}});
  run_ = id;
}

void MlflowRun::send(const v1::Job& job) {
  if (run_.empty()) open(job);
  Json metrics = Json::array();
  for (const v1::Event& event : unsent_) {
    if (event.sequence() <= sequence_) continue;
    const Figures figures = figures_of(event);
    for (const auto& [name, value] : figures.values) {
      if (std::isfinite(value))
        metrics.push_back({{"key", name},
                           {"value", value},
                           {"step", figures.step},
                           {"timestamp", milliseconds_of(event.create_time())}});
    }
    if (metrics.size() < kMostMetrics && &event != &unsent_.back()) continue;
    call("runs/log-batch",
         {{"run_id", run_},
          {"metrics", std::exchange(metrics, Json::array())},
          {"tags", Json::array({keyed(kSequenceTag, std::to_string(event.sequence()))})}});
    sequence_ = event.sequence();
  }
  unsent_.clear();
  if (!is_final(job.state())) return;
  call("runs/update", {{"run_id", run_},
                       {"end_time", milliseconds_of(job.end_time())},
                       {"status", job.state() == v1::Job::SUCCEEDED ? "FINISHED"
                                  : job.state() == v1::Job::FAILED  ? "FAILED"
                                                                    : "KILLED"}});
}

void MlflowRun::add(const v1::WatchJobResponse& news) {
  const v1::Job& job = news.job();
  if (!spec::reports_to(job.spec(), "mlflow")) return;
  std::ranges::copy_if(news.events(), std::back_inserter(unsent_), [](const v1::Event& event) {
    return event.has_metrics() || event.has_evaluation();
  });
  const bool is_due = !since_failure_ || since_failure_->seconds() > kSecondsBetweenTries;
  if (!is_final(job.state()) && !(is_due && (run_.empty() || !unsent_.empty()))) return;
  try {
    send(job);
    since_failure_.reset();
  } catch (const std::exception& exception) {
    const Error error = to_error(exception);
    if (error.code() == Code::kCancelled) return;
    if (!since_failure_) spdlog::warn("warning: the figures do not reach MLflow: {}", error.what());
    since_failure_.emplace();
  }
}

}  // namespace hone::client
