#include "server/http/job_keys.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "common/base/hash.h"
#include "common/formats/data_format.h"
#include "common/spec/data_parts.h"
#include "common/spec/job_reference.h"
#include "common/spec/resolve.h"
#include "server/service/job_queue.h"

namespace hone::server::http {
namespace {

constexpr std::string_view kStepPrefix = "ckpt-step-";

// Only the ending of a name tells a file's format, and OpenAI's files are JSON Lines.
std::string input_name(const FileRecord& file) {
  const std::string& given = file.content().path();
  std::string name = given.substr(given.find_last_of("/\\") + 1);
  return format_of(name).kind || name.ends_with(".gz") ? name : name + ".jsonl";
}

}  // namespace

std::string tuned_model_name(const v1::Job& job, std::optional<std::int64_t> step) {
  const auto plain = [](const std::string& text) {
    return absl::StrReplaceAll(text, {{":", "-"}});
  };
  return fmt::format("ft:{}:{}:{}:{}{}",
                     plain(fs::path(job.spec().model_name_or_path()).filename()), job.owner(),
                     plain(job.spec().run_name()), job_id(job.name()),
                     step ? fmt::format(":{}{}", kStepPrefix, *step) : "");
}

std::string model_reference(const Call& call, const std::string& name) {
  if (!name.starts_with("ft:")) return name;
  const std::vector<std::string> words = absl::StrSplit(name, ':');
  if (words.size() >= 5) {
    const JobId id = number_in(words[4], "");
    std::optional<std::int64_t> step;
    if (words.size() > 5) step = number_in(words[5], std::string(kStepPrefix));
    if (tuned_model_name(JobQueue(call.server, call.caller).get(id), step) == name)
      return spec::JobReference{std::to_string(id), step}.text();
  }
  fail(Code::kNotFound, "{:?} is not the name of a model that this server has tuned", name);
}

void set_keys(const Call& call, spec::Parsed& parsed, const Json& keys) {
  Problems problems;
  for (const auto& entry : keys.items()) {
    const bool may_be_model =
        entry.value().is_string() &&
        (entry.key().ends_with("_name_or_path") || entry.key() == spec::kResumeKey);
    const Json value = may_be_model ? Json(model_reference(call, entry.value())) : entry.value();
    problems.collect([&] { spec::set_key(parsed, entry.key(), value); });
  }
  const v1::JobSpec& given = parsed.spec;
  if (given.has_reward_command() || !given.reward_funcs().empty())
    problems.add(
        "reward_command and reward_funcs run in a client, so HTTP takes neither; use graders");
  if (given.push_to_hub()) problems.add("push_to_hub needs a client: use `hone push` afterwards");
  if (spec::reports_to(given, "mlflow") || spec::reports_to(given, "wandb"))
    problems.add("report_to needs a client that follows the job, and HTTP has none");
  if (given.has_output_dir())
    parsed.notices.emplace_back("output_dir has no effect: the result stays on the server");
  try {
    problems.refuse_if_any();
  } catch (const Error& error) {
    throw ApiError(400, error.what(), "hone");
  }
}

void attach_files(const Call& call, v1::Job& job) {
  v1::JobSpec resolved = job.spec();
  Problems problems;
  std::vector<std::string> notices;
  spec::resolve_data_parts(resolved, problems, notices);
  problems.refuse_if_any();
  for (const spec::Source& source : spec::data_sources(resolved)) {
    if (!source.is_files || spec::has_input(job, source.key)) continue;
    const std::vector<std::string> ids = absl::StrSplit(source.path, '\n');
    for (const std::string& id : ids) {
      const FileRecord file = UserFiles(call).get(FileRecord::FILE, number_in(id, kFilePrefix));
      (*job.add_inputs() = file.content())
          .set_path(
              fmt::format("{}/{}{}", source.key, ids.size() > 1 ? id + "/" : "", input_name(file)));
    }
  }
}

// OpenAI's clients send no key, but count their tries.
std::string request_id_of(const Request& request) {
  constexpr double kSecondsBetweenTries = 60;
  if (const std::string key = request.head.header("idempotency-key"); !key.empty())
    return "http/key/" + sha256(key);
  const std::string prefix = fmt::format("http/{}/", sha256(request.body));
  int retries = 0;
  double timeout = 0;
  if (!absl::SimpleAtod(request.head.header("x-stainless-read-timeout"), &timeout)) timeout = 600;
  const Call& call = request.call();
  std::optional<std::string> earlier;
  if (absl::SimpleAtoi(request.head.header("x-stainless-retry-count"), &retries) && retries > 0)
    earlier = JobQueue(call.server, call.caller)
                  .recent_request(prefix, retries * Seconds(timeout + kSecondsBetweenTries));
  // A try that the client has given up on must not follow the next.
  call.require_present();
  return earlier.value_or(prefix + random_id());
}

}  // namespace hone::server::http
