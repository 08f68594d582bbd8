#include "common/base/hash.h"
#include "common/base/proto_json.h"
#include "common/report/events.h"
#include "common/spec/job_reference.h"
#include "common/spec/keys.h"
#include "common/spec/reference.h"
#include "common/spec/resolve.h"
#include "server/http/job_keys.h"
#include "server/http/page/routes.h"
#include "server/http/parameters.h"
#include "server/service/api.h"
#include "server/service/job_queue.h"

namespace hone::server::http {
namespace {

// An RPC with its messages as JSON.
template <class Message>
Route rpc_route() {
  std::string name = Message::descriptor()->name();
  name.resize(name.rfind("Request"));
  return {"POST", "/api/" + name, name, [](Request& request) -> Response {
            Message message;
            take_known_fields(request.json(), message);
            return to_json(answer(request.call(), message));
          }};
}

// A browser can hash only on a secure page, so the secret is made here.
Response create_token(Request& request) {
  const std::string secret = make_secret();
  v1::CreateTokenRequest message;
  take_known_fields(request.json(), *message.mutable_token());
  message.set_secret_sha256(sha256(secret));
  return Json{{"token", to_json(answer(request.call(), message))}, {"secret", secret}};
}

// The page of the log before an event, oldest first.
Response read_log_page(Request& request) {
  constexpr int kLines = 200;
  Parameters query = Parameters::of_text(request.head.query);
  const std::int64_t before = query.integer("before", 1, INT64_MAX).value_or(INT64_MAX);
  const JobQueue queue(request.call().server, request.call().caller);
  std::vector<v1::Event> events =
      queue.events_before(number_in(request.head.id, ""), before, kLines);
  std::ranges::reverse(events);
  Json lines = Json::array();
  for (const v1::Event& event : events) {
    const bool is_fault = event.message().level() == v1::Event::Message::WARNING ||
                          event.state_change().state() == v1::Job::FAILED;
    lines.push_back({{"sequence", event.sequence()},
                     {"time", to_json(event.create_time())},
                     {"text", report::describe(event)},
                     {"is_fault", is_fault}});
  }
  return Json{{"lines", lines}};
}

bool names_present_job(const JobQueue& queue, const Json& value) try {
  const auto reference = spec::JobReference::parse(value.is_string() ? value : "");
  if (!reference) return false;
  const JobId id = queue.id_of("jobs/" + reference->job);
  reference->step ? void(queue.checkpoint(id, *reference->step)) : void(queue.get(id));
  return true;
} catch (const Error& error) {
  if (error.code() != Code::kNotFound) throw;
  return false;
}

// A clone keeps the uploads of the keys that it leaves as they were. Those of a job that is still
// there are found again, which gives the clone its lineage.
void inherit_inputs(const JobQueue& queue, const v1::Job& original, v1::Job& clone) {
  for (const v1::File& file : original.inputs()) {
    const spec::Field* field =
        spec::find_field(file.path().substr(0, file.path().find_first_of("./")));
    if (!field) continue;
    const Json value = field_to_json(clone.spec(), field);
    const bool is_kept =
        value == field_to_json(original.spec(), field) && !names_present_job(queue, value);
    if (is_kept) *clone.add_inputs() = file;
  }
}

Response submit_form(Request& request) {
  const JobQueue queue(request.call().server, request.call().caller);
  Parameters body(request.json());
  spec::Parsed parsed;
  set_keys(request.call(), parsed, body.object("keys").whole());
  v1::SubmitJobRequest submission;
  v1::Job& job = *submission.mutable_job();
  *job.mutable_spec() = parsed.spec;
  if (const auto original = body.integer("clone_of", 1, INT64_MAX))
    inherit_inputs(queue, queue.get(*original), job);
  if (const auto shown = body.integer("check", 0, 100)) {
    job.set_kind(v1::Job::CHECK);
    job.mutable_check()->set_show(static_cast<std::int32_t>(*shown));
  }
  body.refuse_unread();
  attach_files(request.call(), job);
  submission.set_request_id(request_id_of(request));
  return to_json(queue.submit(submission, parsed.notices));
}

}  // namespace

std::vector<Route> page_api_routes() {
  return {rpc_route<v1::GetCallerRequest>(),
          rpc_route<v1::ListJobsRequest>(),
          rpc_route<v1::GetJobRequest>(),
          rpc_route<v1::CancelJobRequest>(),
          rpc_route<v1::PauseJobRequest>(),
          rpc_route<v1::ResumeJobRequest>(),
          rpc_route<v1::DeleteJobRequest>(),
          rpc_route<v1::ListCheckpointsRequest>(),
          rpc_route<v1::ListWorkersRequest>(),
          rpc_route<v1::DrainWorkerRequest>(),
          rpc_route<v1::ListTokensRequest>(),
          rpc_route<v1::RevokeTokenRequest>(),
          {"POST", "/api/CreateToken", "CreateToken", create_token},
          {"POST", "/api/SubmitJob", "SubmitJob", submit_form},
          {"GET", "/api/jobs/{}/log", "GetJob", read_log_page},
          {"GET", "/api/keys", "ListJobs",
           [keys = spec::describe_keys()](Request&) -> Response { return keys; }}};
}

}  // namespace hone::server::http
