#include <absl/strings/ascii.h>

#include "common/base/proto_json.h"
#include "common/formats/data_format.h"
#include "common/report/events.h"
#include "common/spec/adapters.h"
#include "common/spec/data_parts.h"
#include "common/spec/job_reference.h"
#include "common/spec/keys.h"
#include "common/spec/resolve.h"
#include "server/http/job_keys.h"
#include "server/http/openai/hyperparameters.h"
#include "server/http/openai/listing.h"
#include "server/http/openai/result_file.h"
#include "server/http/openai/routes.h"

namespace hone::server::http {
namespace {

using v1::Job;

constexpr const char* kJobPrefix = "ftjob-";

JobQueue queue_of(const Request& request) { return {request.call().server, request.call().caller}; }

std::string status_name(Job::State state) {
  if (state == Job::PREPARING) return "validating_files";
  return state == Job::PAUSED ? "queued" : absl::AsciiStrToLower(Job::State_Name(state));
}

Json error_object(const Job& job) {
  if (job.state() != Job::FAILED) return nullptr;
  for (const auto& [key, theirs] : {std::pair(spec::kTrainKey, "training_file"),
                                    std::pair(spec::kValidationKey, "validation_file")}) {
    const std::string id = field_to_json(job.spec(), spec::find_field(key));
    for (const v1::File& file : inputs_under(job, key)) {
      const bool is_named = job.state_reason().find(file.path()) != std::string::npos ||
                            job.state_reason().find(id + ":") != std::string::npos;
      if (job.attempt() == 0 && is_named)
        return {{"code", fmt::format("invalid_{}", theirs)},
                {"message", job.state_reason()},
                {"param", theirs}};
    }
  }
  return {{"code", "job_failed"}, {"message", job.state_reason()}, {"param", nullptr}};
}

Json job_object(const Job& job) {
  const v1::JobSpec& keys = job.spec();
  const std::string id = std::to_string(job_id(job.name()));
  const bool has_succeeded = job.state() == Job::SUCCEEDED;
  const std::optional<double> left = seconds_left(job);
  return {
      {"id", kJobPrefix + id},
      {"object", "fine_tuning.job"},
      {"model", job.requested_model().empty() ? keys.model_name_or_path() : job.requested_model()},
      {"status", status_name(job.state())},
      {"created_at", job.create_time().seconds()},
      {"finished_at", job.has_end_time() ? Json(job.end_time().seconds()) : Json()},
      {"estimated_finish", left ? Json(timestamp_now().seconds() + std::llround(*left)) : Json()},
      {"error", error_object(job)},
      {"fine_tuned_model",
       has_succeeded && spec::trains(keys) ? Json(tuned_model_name(job)) : Json()},
      {"organization_id", job.owner()},
      {"result_files", has_succeeded ? Json::array({kResultPrefix + id}) : Json::array()},
      {"trained_tokens", has_succeeded && job.progress().step() == job.step()
                             ? Json(job.progress().tokens())
                             : Json()},
      {"training_file", keys.has_train_file() ? keys.train_file() : keys.dataset_name()},
      {"validation_file", keys.has_validation_file() ? Json(keys.validation_file()) : Json()},
      {"seed", keys.seed()},
      {"hyperparameters", hyperparameters_of(keys)},
      {"method", method_object(keys)},
      {"integrations", Json::array()},
      {"metadata", std::map(job.metadata().begin(), job.metadata().end())},
      {"user_provided_suffix", keys.has_run_name() ? Json(keys.run_name()) : Json()},
      {"hone",
       {{"id", id},
        {"state", Job::State_Name(job.state())},
        {"reason", job.waiting_reason().empty() ? job.state_reason() : job.waiting_reason()},
        {"is_pausing", job.stopping() == v1::Interruption::PAUSED},
        {"step", job.step()},
        {"total_steps", job.summary().total_steps()},
        {"keys", to_json(keys)}}}};
}

// Returns its rows, if those are its lines.
std::int64_t check_file_id(const Call& call, Parameters& body, const std::string& name) try {
  const FileRecord file =
      UserFiles(call).get(FileRecord::FILE, number_in(body.required_text(name), kFilePrefix));
  const DataFormat format = format_of(file.content().path());
  const bool has_lines =
      !file.content().path().ends_with(".gz") &&
      (!format.kind || format.ending == ".jsonl" || format.kind == DataFormat::Kind::kCsv);
  const std::int64_t header = format.kind == DataFormat::Kind::kCsv ? 1 : 0;
  return has_lines ? std::max<std::int64_t>(file.lines() - header, 0) : 0;
} catch (const Error& error) {
  if (error.code() != Code::kNotFound) throw;
  body.refuse(name, fmt::format("is not valid: {}", error.what()));
}

bool is_adapter(const JobQueue& queue, const std::string& model) {
  const auto reference = spec::JobReference::parse(model);
  if (!reference) return false;
  const Job earlier = queue.get(queue.id_of("jobs/" + reference->job));
  return earlier.kind() == Job::TRAIN && spec::uses_lora(earlier.spec());
}

// Those of the body's own parameters that are job keys by other names.
Json keys_in(Parameters& body) {
  Json keys = body.object("hone").whole();
  for (const auto& [theirs, ours] :
       {std::pair("model", spec::kModelKey), std::pair("training_file", spec::kTrainKey),
        std::pair("validation_file", spec::kValidationKey), std::pair("suffix", "run_name"),
        std::pair("seed", "seed")}) {
    const Json value = body.take(theirs);
    if (value.is_null()) continue;
    if (keys.contains(ours))
      body.refuse(theirs, fmt::format("and hone.{} say the same thing; give one of them", ours));
    keys[ours] = value;
  }
  return keys;
}

Response create_job(Request& request) {
  const JobQueue queue = queue_of(request);
  Parameters body(request.json());
  v1::SubmitJobRequest submission;
  Job& job = *submission.mutable_job();
  job.set_requested_model(body.required_text("model"));
  const std::int64_t rows = check_file_id(request.call(), body, "training_file");
  if (body.text("validation_file")) check_file_id(request.call(), body, "validation_file");
  body.refuse_unless("integrations", Json::array({Json::array()}),
                     "the server sends nothing out; Hone's Python client reports to wandb");
  Parameters metadata = body.object("metadata");
  for (const auto& entry : metadata.whole().items())
    (*job.mutable_metadata())[entry.key()] = metadata.text(entry.key()).value_or("");

  spec::Parsed parsed;
  body.integer("seed", 0, INT64_MAX);
  set_keys(request.call(), parsed, keys_in(body));
  apply_hyperparameters(body, {rows, is_adapter(queue, parsed.spec.model_name_or_path())},
                        parsed.spec);
  body.refuse_unread();
  *job.mutable_spec() = parsed.spec;
  attach_files(request.call(), job);
  submission.set_request_id(request_id_of(request));
  return job_object(queue.submit(submission, parsed.notices));
}

Response list_jobs(Request& request) {
  Parameters query = Parameters::of_text(request.head.query);
  JobFilter filter{.kind = Job::TRAIN};
  for (const auto& [name, value] : request.head.query) {
    const std::string_view opening = "metadata[";
    const bool is_entry = name.starts_with(opening) && name.ends_with(']');
    if (!is_entry && name != "metadata") continue;
    if (!filter.metadata) filter.metadata.emplace();
    if (!is_entry) query.refuse_unless(name, {"null", ""}, "give metadata[KEY]=VALUE, or null");
    if (is_entry)
      (*filter.metadata)[name.substr(opening.size(), name.size() - opening.size() - 1)] =
          *query.text(name);
  }
  const Listing listing(query, kJobPrefix, 20, 1000);
  return listing.fill(
      queue_of(request).list(filter, listing.after().value_or(INT64_MAX), listing.to_fetch()),
      job_object);
}

Job named_job(const Request& request) {
  Job job = queue_of(request).get(number_in(request.head.id, kJobPrefix));
  if (job.kind() != Job::TRAIN && job.state() != Job::FAILED)
    fail(Code::kNotFound, "{} tunes no model", job.name());
  return job;
}

std::function<Response(Request&)> acting(void (JobChange::*action)()) {
  return [action](Request& request) -> Response {
    Parameters(request.json()).refuse_unread();
    return job_object(queue_of(request).act(job_id(named_job(request).name()), action));
  };
}

Json event_object(const Job& job, const std::string& prefix, const v1::Event& event) {
  const bool has_figures = event.has_metrics() || event.has_evaluation();
  Json data = has_figures ? metrics_under_openai_names(event) : Json::object();
  if (has_figures) data["total_steps"] = job.summary().total_steps();
  return {{"id", prefix + std::to_string(event.sequence())},
          {"object", "fine_tuning.job.event"},
          {"created_at", event.create_time().seconds()},
          {"level", event.state_change().state() == Job::FAILED              ? "error"
                    : event.message().level() == v1::Event::Message::WARNING ? "warn"
                                                                             : "info"},
          {"message", report::describe(event)},
          {"type", has_figures ? "metrics" : "message"},
          {"data", data}};
}

Response list_events(Request& request) {
  const Job job = named_job(request);
  const std::string prefix = fmt::format("ftevent-{}-", job_id(job.name()));
  Parameters query = Parameters::of_text(request.head.query);
  const Listing listing(query, prefix, 20, 1000);
  const std::vector<v1::Event> events = queue_of(request).events_before(
      job_id(job.name()), listing.after().value_or(INT64_MAX), listing.to_fetch());
  Json page = listing.fill(events, std::bind_front(event_object, std::cref(job), prefix));
  // Large events make a page shorter.
  if (!events.empty() && events.back().sequence() > 1) page["has_more"] = true;
  return page;
}

Json checkpoint_object(const Job& job, const std::string& prefix,
                       const v1::Checkpoint& checkpoint) {
  v1::Event measured;
  measured.mutable_evaluation()->set_step(checkpoint.step());
  *measured.mutable_evaluation()->mutable_metrics() = checkpoint.metrics();
  Json metrics = metrics_under_openai_names(measured);
  if (checkpoint.metrics().contains("loss"))
    metrics["train_loss"] = checkpoint.metrics().at("loss");
  return {{"id", prefix + std::to_string(checkpoint.step())},
          {"object", "fine_tuning.job.checkpoint"},
          {"created_at", std::max(checkpoint.create_time().seconds(), job.create_time().seconds())},
          {"fine_tuned_model_checkpoint", tuned_model_name(job, checkpoint.step())},
          {"fine_tuning_job_id", kJobPrefix + std::to_string(job_id(job.name()))},
          {"step_number", checkpoint.step()},
          {"metrics", metrics}};
}

Response list_checkpoints(Request& request) {
  const Job job = named_job(request);
  const std::string prefix = fmt::format("ftckpt-{}-", job_id(job.name()));
  Parameters query = Parameters::of_text(request.head.query);
  const Listing listing(query, prefix, 10, 1000);
  std::vector<v1::Checkpoint> all = queue_of(request).checkpoints(job_id(job.name()), -1, -1);
  std::erase_if(all, [&](const v1::Checkpoint& checkpoint) {
    return checkpoint.step() >= listing.after().value_or(INT64_MAX);
  });
  std::ranges::reverse(all);
  return listing.fill(all, std::bind_front(checkpoint_object, std::cref(job), prefix));
}

}  // namespace

std::vector<Route> fine_tuning_routes() {
  const std::string jobs = "/v1/fine_tuning/jobs";
  return {{"POST", jobs, "SubmitJob", create_job},
          {"GET", jobs, "ListJobs", list_jobs},
          {"GET", jobs + "/{}", "GetJob",
           [](Request& request) -> Response { return job_object(named_job(request)); }},
          {"POST", jobs + "/{}/cancel", "CancelJob", acting(&JobChange::cancel)},
          {"POST", jobs + "/{}/pause", "PauseJob", acting(&JobChange::pause)},
          {"POST", jobs + "/{}/resume", "ResumeJob", acting(&JobChange::resume)},
          {"GET", jobs + "/{}/events", "GetJob", list_events},
          {"GET", jobs + "/{}/checkpoints", "ListCheckpoints", list_checkpoints}};
}

}  // namespace hone::server::http
