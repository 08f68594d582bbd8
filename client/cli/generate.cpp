#include <spdlog/spdlog.h>
#include <unistd.h>

#include <map>

#include "client/cli/commands.h"
#include "client/cli/model_job.h"
#include "client/cli/present.h"
#include "common/base/text.h"
#include "common/spec/resolve.h"
#include "data/files/records.h"

namespace hone::cli {
namespace {

// Takes a row, a list of messages, or a list of either.
void add_rows(const Json& json, v1::Generation& generation) {
  if (!json.is_array()) {
    generation.add_rows(json.dump());
  } else if (!json.empty() && json.front().contains("role")) {
    generation.add_rows(Json{{"messages", json}}.dump());
  } else {
    for (const Json& item : json) add_rows(item, generation);
  }
}

// The file is one JSON value, or one a line.
void read_conversations(const std::string& file, v1::Generation& generation) {
  if (const std::string text = data::read_text(file); Json::accept(text)) {
    add_rows(parse_json(text, file), generation);
    return;
  }
  data::for_each_line(file, [&](std::int64_t line, std::string_view text) {
    add_rows(parse_json(text, fmt::format("{}, line {}", file, line)), generation);
    return true;
  });
}

v1::Job generation_job(const Options& options) {
  v1::Job job = parse_job(options);
  if (job.spec().has_test_file())
    refuse("test_file does not apply here; `hone predict --input` takes a file");
  job.set_kind(v1::Job::GENERATE);
  *job.mutable_generation() = options.generation;
  if (!options.job.empty()) job.mutable_generation()->set_source_job(client::job_name(options.job));
  return job;
}

v1::Job job_for_prompts(const Options& options) {
  v1::Job job = generation_job(options);
  v1::Generation& generation = *job.mutable_generation();
  if (generation.has_logprobs() && !options.json) refuse("--logprobs needs --json");
  if (!options.images.empty() && options.prompts.empty()) refuse("--image needs a --prompt");
  for (const std::string& prompt : options.prompts) {
    Json row = {{"prompt", checked_utf8(prompt, "--prompt")}};
    for (const std::string& image : options.images)
      row["images"].push_back(checked_utf8(image, "--image"));
    generation.add_rows(row.dump());
  }
  if (!options.messages_file.empty()) read_conversations(options.messages_file, generation);
  return job;
}

}  // namespace

void generate(const Options& options) {
  const v1::Job job = job_for_prompts(options);
  // By row and index, since a second attempt answers again.
  std::map<std::pair<std::int32_t, std::int32_t>, v1::Event::Completion> answers;
  const auto on_event = [&](const v1::Event& event) {
    if (event.has_completion())
      answers[{event.completion().row(), event.completion().index()}] = event.completion();
  };
  run_model_job(options, job, fs::temp_directory_path(), on_event, [](const auto&, const auto&) {});

  for (int number = 0; const auto& [place, answer] : answers) {
    if (options.json) {
      print_json(to_json(answer));
      continue;
    }
    // A program that reads the answer gets it as it is.
    fmt::print("{}{}\n", number++ > 0 ? "\n" : "",
               ::isatty(STDOUT_FILENO) ? without_controls(answer.text(), "\n\t") : answer.text());
    std::fflush(stdout);
    if (!answer.stopped()) spdlog::info("(answer {} was cut off at its limit of tokens)", number);
  }
}

void predict(const Options& options) {
  v1::Job job = generation_job(options);
  job.mutable_spec()->set_test_file(checked_utf8(options.input, "--input"));
  const fs::path path = expand_home(options.output);
  if (std::error_code not_there; fs::equivalent(expand_home(options.input), path, not_there))
    refuse("--output is the input; choose another");
  const v1::Job ended = run_job_for_file(options, job, spec::kPredictionsFile);
  spdlog::info("the predictions are in {}", options.output);
  if (options.json) print_json(job_to_json(ended));
}

}  // namespace hone::cli
