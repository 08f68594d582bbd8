#include <spdlog/spdlog.h>

#include <map>

#include "client/cli/commands.h"
#include "client/cli/present.h"
#include "client/cli/private_service.h"
#include "client/cli/progress.h"
#include "common/text.h"
#include "data/records.h"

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

v1::Job make_job(const Options& options) {
  v1::Job job = parse_job(options);
  job.set_kind(v1::Job::GENERATE);
  v1::Generation& generation = *job.mutable_generation() = options.generation;
  if (!options.job.empty()) generation.set_source_job(client::job_name(options.job));
  for (const std::string& prompt : options.prompts) {
    generation.add_rows(Json{{"prompt", checked_utf8(prompt, "--prompt")}}.dump());
  }
  if (!options.messages_file.empty()) read_conversations(options.messages_file, generation);
  return job;
}

}  // namespace

void generate(const Options& options) {
  v1::Job job = make_job(options);
  // By row, since a second attempt answers again.
  std::map<std::int32_t, v1::Event::Completion> answers;
  Progress progress;
  const auto on_news = [&](const client::Client&, const v1::WatchJobResponse& news) {
    for (const v1::Event& event : news.events()) {
      if (event.has_completion()) answers[event.completion().row()] = event.completion();
      if (event.has_message()) progress.print(stderr, describe(event));
    }
    progress.update(news);
  };
  const auto on_end = [](const client::Client&, const v1::Job& ended) { require_success(ended); };

  if (options.job.empty()) {
    if (options.server != environment("HONE_SERVER").value_or(rpc::kDefaultAddress)) {
      spdlog::warn("warning: --server has no effect: without --job, the model runs here");
    }
    const auto inputs = client::find_local_inputs(job, client::Models::kReadInPlace);
    run_privately(job, inputs, fs::temp_directory_path(), options.stop, on_news, on_end);
  } else {
    const auto inputs = client::find_local_inputs(job, client::Models::kUpload);
    const client::Client client = connect(options);
    const std::string name = client.submit(job, inputs).name();
    try {
      require_success(client.watch(name, true, std::bind_front(on_news, std::cref(client))));
    } catch (const Error&) {
      // Nobody is left to read the answers.
      if (options.stop.stop_requested()) client::Client(endpoint_of(options)).cancel(name);
      throw;
    }
  }

  for (const auto& [row, answer] : answers) {
    if (options.json) {
      print_json(to_json(answer));
      continue;
    }
    fmt::print("{}{}\n", row > 0 ? "\n" : "", answer.text());
    std::fflush(stdout);
    if (!answer.stopped()) spdlog::info("(answer {} was cut off at its limit of tokens)", row + 1);
  }
}

}  // namespace hone::cli
