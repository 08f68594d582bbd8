#include "client/report/saved_run.h"

#include <cmath>

#include "common/base/json.h"
#include "common/base/proto_json.h"
#include "common/spec/parse.h"

namespace hone::client {
namespace {

constexpr const char* kStateFile = "trainer_state.json";

fs::path comparison_path(const fs::path& folder) {
  return folder / "runs" / "held_out_answers.json";
}

// Nothing for the closing entry.
std::optional<v1::Event> event_of(const Json& entry) {
  std::map<std::string, double> figures;
  for (const auto& [name, value] : entry.items()) {
    if (value.is_number()) figures[name] = value;
  }
  const auto take = [&](const char* name) {
    const auto node = figures.extract(name);
    return node ? node.mapped() : NAN;
  };
  const bool is_step = entry.contains("loss");
  const auto step = Fields(entry, kStateFile).require<std::int64_t>("step");
  if (entry.contains("train_loss")) return std::nullopt;
  figures.erase("step");
  figures.erase("epoch");
  v1::Event event;
  if (!is_step) {
    event.mutable_evaluation()->set_step(step);
    event.mutable_evaluation()->mutable_metrics()->insert(figures.begin(), figures.end());
    return event;
  }
  v1::Event::Metrics& logged = *event.mutable_metrics();
  logged.set_step(step);
  logged.set_loss(take("loss"));
  logged.set_grad_norm(take("grad_norm"));
  logged.set_learning_rate(take("learning_rate"));
  logged.set_tokens_per_second(NAN);
  logged.mutable_metrics()->insert(figures.begin(), figures.end());
  return event;
}

// Its user may have rewritten the card, and then the settings are not known.
v1::JobSpec settings_in_card(const fs::path& folder) try {
  constexpr std::string_view kOpening = "in the form of a job file:\n\n```yaml\n";
  const std::string card = read_file(folder / "README.md");
  const std::size_t start = card.find(kOpening);
  if (start == std::string::npos) return {};
  const std::string rest = card.substr(start + kOpening.size());
  const TemporaryFolder scratch;
  write_file(scratch.path() / "job.yaml", rest.substr(0, rest.find("\n```")));
  return spec::parse({scratch.path() / "job.yaml"}).spec;
} catch (const Error&) {
  return {};
}

}  // namespace

Run read_saved_run(const fs::path& folder) {
  if (!fs::exists(folder / kStateFile))
    refuse("{} has no {}; name the folder of a result or of a checkpoint", folder.string(),
           kStateFile);
  Fields state(read_json(folder / kStateFile), (folder / kStateFile).string());
  Run run{.folder = folder.string()};
  *run.job.mutable_spec() = settings_in_card(folder);
  run.job.set_step(state.require<std::int64_t>("global_step"));
  run.job.mutable_summary()->set_total_steps(state.get<std::int64_t>("max_steps", run.job.step()));
  for (const Json& entry : state.require<std::vector<Json>>("log_history")) {
    const auto event = event_of(entry);
    event ? run.events.push_back(*event) : run.job.set_state(v1::Job::SUCCEEDED);
  }
  if (fs::exists(comparison_path(folder)))
    read_message(comparison_path(folder), *run.events.emplace_back().mutable_comparison());
  return run;
}

void save_comparison(const fs::path& folder, const v1::Event::Comparison& comparison) {
  if (!comparison.rows().empty()) return write_message(comparison_path(folder), comparison);
  fs::remove(comparison_path(folder));
}

}  // namespace hone::client
