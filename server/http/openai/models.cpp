#include "common/spec/data_parts.h"
#include "common/spec/job_reference.h"
#include "common/spec/methods.h"
#include "server/http/job_keys.h"
#include "server/http/openai/routes.h"
#include "server/http/parameters.h"
#include "server/service/job_queue.h"

namespace hone::server::http {
namespace {

Json model_object(const std::string& id, const v1::Job& job, const std::string& owner) {
  return {{"id", id},
          {"object", "model"},
          {"created", job.create_time().seconds()},
          {"owned_by", owner}};
}

// The results of the newest jobs, and the models that those began from.
Json known_models(const Call& call) {
  constexpr int kMostJobs = 1000;
  Json models = Json::array();
  std::map<std::string, Json> bases;
  for (const v1::Job& job :
       JobQueue(call.server, call.caller)
           .list({.states = {v1::Job::SUCCEEDED}, .kind = v1::Job::TRAIN}, INT64_MAX, kMostJobs)) {
    if (!spec::trains(job.spec()) || spec::learns_scores(job.spec())) continue;
    models.push_back(model_object(tuned_model_name(job), job, job.owner()));
    // One that was uploaded has no name on the server.
    const std::string& base = job.spec().model_name_or_path();
    if (inputs_under(job, "model_name_or_path").empty())
      bases[base] = model_object(base, job, "system");
  }
  for (const auto& [name, model] : bases) models.push_back(model);
  return models;
}

[[noreturn]] void fail_without_model(const std::string& name) {
  throw ApiError(404, fmt::format("no job here has tuned or made a model {:?}", name), "model",
                 "model_not_found");
}

// The job of a tuned model, and the step if it is a checkpoint.
std::pair<v1::Job, std::optional<std::int64_t>> find_tuned(const Call& call,
                                                           const std::string& name) try {
  const JobQueue queue(call.server, call.caller);
  const auto reference = spec::JobReference::parse(model_reference(call, name));
  if (!reference) fail_without_model(name);
  const JobId id = queue.id_of("jobs/" + reference->job);
  v1::Job job = queue.get(id);
  if (reference->step) queue.checkpoint(id, *reference->step);
  if (!spec::trains(job.spec()) || (!reference->step && job.state() != v1::Job::SUCCEEDED))
    fail_without_model(name);
  return {std::move(job), reference->step};
} catch (const Error& error) {
  if (error.code() == Code::kNotFound) fail_without_model(name);
  throw;
}

Response list_models(Request& request) {
  Parameters::of_text(request.head.query).refuse_unread();
  return Json{{"object", "list"}, {"data", known_models(request.call())}};
}

Response retrieve_model(Request& request) {
  const std::string& name = request.head.id;
  for (const Json& model : name.starts_with("ft:") ? Json::array() : known_models(request.call())) {
    if (model["id"] == name) return model;
  }
  const v1::Job job = find_tuned(request.call(), name).first;
  return model_object(name, job, job.owner());
}

Response delete_model(Request& request) {
  const JobQueue queue(request.call().server, request.call().caller);
  const auto [job, step] = find_tuned(request.call(), request.head.id);
  queue.act(job_id(job.name()), [step = step](JobChange& change) {
    step ? change.remove_checkpoint(*step) : change.remove();
  });
  return Json{{"id", request.head.id}, {"object", "model"}, {"deleted", true}};
}

}  // namespace

std::vector<Route> model_routes() {
  return {{"GET", "/v1/models", "ListJobs", list_models},
          {"GET", "/v1/models/{*}", "GetJob", retrieve_model},
          {"DELETE", "/v1/models/{*}", "DeleteJob", delete_model}};
}

}  // namespace hone::server::http
