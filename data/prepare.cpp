#include "data/prepare.h"

#include <algorithm>
#include <cmath>

#include "common/progress.h"
#include "common/spec/resolve.h"
#include "common/stop.h"
#include "data/encoder.h"
#include "data/lines.h"
#include "data/text_files.h"
#include "shapes/memory.h"

namespace hone::data {
namespace {

// Notes a fault of one row. One that every row would share passes through.
void check_row(Problems& problems, const std::string& place, std::string_view text,
               const std::function<void(const Json&)>& use) {
  note_progress();
  Json row;
  problems.collect([&] { row = parse_object(text, place); });
  try {
    if (row.is_object()) use(row);
  } catch (const Error& error) {
    if (error.code() != Code::kInvalidArgument) throw;
    problems.add("{}: {}", place, error.what());
  }
}

std::string list_lines(const std::vector<std::int64_t>& lines) {
  constexpr std::size_t kMost = 20;
  return fmt::format("{} {}{}", lines.size() == 1 ? "line" : "lines",
                     fmt::join(std::span(lines).first(std::min(lines.size(), kMost)), ", "),
                     lines.size() > kMost ? ", ..." : "");
}

struct Census {
  std::int64_t rows = 0;
  std::int64_t examples = 0;
  std::int64_t tokens = 0;
  std::int64_t learnt = 0;
  std::int64_t longest = 0;
  std::int64_t split_rows = 0;
  std::vector<std::int64_t> cut_lines;
  std::vector<std::int64_t> dropped_lines;

  // Cuts the example to length and counts it. Returns false if it has nothing to learn.
  bool admit(std::int64_t line, Example& example, std::int64_t max_length) {
    const std::int64_t whole = count_learnt(example.labels);
    const std::int64_t length = std::min(std::ssize(example.ids), max_length);
    example.ids.resize(length);
    example.labels.resize(length);
    const std::int64_t kept = count_learnt(example.labels);
    if (kept == 0) {
      dropped_lines.push_back(line);
      return false;
    }
    if (kept < whole) cut_lines.push_back(line);
    ++examples;
    tokens += length;
    learnt += kept;
    longest = std::max(longest, length);
    return true;
  }
};

class Preparation {
 public:
  Preparation(const Task& task, Reporter& reporter, std::stop_token stop)
      : task_(task),
        spec_(task.job().spec()),
        reporter_(reporter),
        stop_(std::move(stop)),
        model_folder_(task.inputs().at(spec::kModelKey)),
        model_(shapes::read_model_config(model_folder_)),
        text_folder_(text_folder()),
        encoder_(text_folder_, model_, spec_, task.job().create_time().seconds()) {}

  v1::Summary run() {
    if (!model_.rope && max_length() > model_.context) {
      refuse("max_length is {}, but the model has only {} positions", max_length(), model_.context);
    }
    if (task_.job().kind() == v1::Job::GENERATE) write_prompts();
    for (const spec::DataFile& file : spec::data_files(spec_)) write_examples(file);
    problems_.refuse_if_any();
    write_text();
    summarise_model();
    return summary_;
  }

 private:
  // An adapter that was saved with a tokenizer was trained with it.
  fs::path text_folder() const {
    const auto adapter = find_input(task_, spec::kAdapterKey);
    return adapter && has_tokenizer(*adapter) ? *adapter : model_folder_;
  }

  std::int64_t max_length() const {
    return spec_.has_max_length() ? spec_.max_length() : model_.context;
  }

  void write_prompts() {
    TokenWriter writer(tokens_path(task_.output_dir(), kPrompts));
    for (std::int64_t number = 1; const std::string& text : task_.job().generation().rows()) {
      check_row(problems_, fmt::format("prompt {}", number), text, [&](const Json& row) {
        const std::vector<std::int32_t> ids = encoder_.prompt(row);
        if (ids.empty()) refuse("it is empty");
        if (std::ssize(ids) >= max_length()) {
          refuse("its {} tokens leave no room for an answer within {}", ids.size(), max_length());
        }
        summary_.set_longest_example(std::max(summary_.longest_example(), std::ssize(ids)));
        writer.add(number, {ids, ids});
      });
      ++number;
    }
    writer.flush();
  }

  void write_examples(const spec::DataFile& file) {
    TokenWriter writer(tokens_path(task_.output_dir(), file.key));
    Census census;
    const std::size_t problems_before = problems_.count();
    for_each_line(task_.inputs().at(file.key), [&](std::int64_t line, std::string_view text) {
      if (census.rows == 0 && text.starts_with('[')) {
        refuse("{} is a JSON array, and Hone reads one object a line; `jq -c '.[]'` converts it",
               file.path);
      }
      check_row(problems_, fmt::format("{}, line {}", file.path, line), text, [&](const Json& row) {
        std::vector<Example> examples = encoder_.examples(row);
        if (examples.size() > 1) ++census.split_rows;
        for (Example& example : examples) {
          if (census.admit(line, example, max_length())) writer.add(line, example);
        }
      });
      throw_if_stopped(stop_);
      return ++census.rows != file.max_rows;
    });
    writer.flush();
    if (problems_.count() == problems_before) report(file, census);
  }

  void report(const spec::DataFile& file, const Census& census) {
    if (census.rows == 0) return problems_.add("{} has no rows", file.path);
    if (census.examples == 0) {
      return problems_.add("{}: no row has a token to learn within its first {} (max_length)",
                           file.path, max_length());
    }
    reporter_.info("{}: {} examples, {} tokens, {} of them learnt; the longest has {}", file.path,
                   census.examples, census.tokens, census.learnt, census.longest);
    if (census.split_rows > 0) {
      reporter_.info("{}: {} rows became several examples, as the template rewrites earlier turns",
                     file.path, census.split_rows);
    }
    if (!census.cut_lines.empty()) {
      reporter_.warn("{}: {} examples lose learnt tokens beyond max_length {}: {}", file.path,
                     census.cut_lines.size(), max_length(), list_lines(census.cut_lines));
    }
    if (!census.dropped_lines.empty()) {
      reporter_.warn("{}: dropped {} examples with nothing to learn within max_length {}: {}",
                     file.path, census.dropped_lines.size(), max_length(),
                     list_lines(census.dropped_lines));
    }
    summary_.set_longest_example(std::max(summary_.longest_example(), census.longest));
    if (file.key == "train_file") plan_steps(census.examples);
  }

  void plan_steps(std::int64_t examples) {
    const std::int64_t batch = spec_.per_device_train_batch_size();
    if (spec_.dataloader_drop_last()) examples -= examples % batch;
    if (examples == 0) {
      return problems_.add("dataloader_drop_last leaves nothing: there are fewer than {} examples",
                           batch);
    }
    const std::int64_t per_step = batch * spec_.gradient_accumulation_steps();
    const std::int64_t per_epoch = (examples + per_step - 1) / per_step;
    const double by_epochs = std::ceil(spec_.num_train_epochs() * static_cast<double>(per_epoch));
    summary_.set_train_examples(examples);
    summary_.set_examples_per_step(per_step);
    summary_.set_steps_per_epoch(per_epoch);
    summary_.set_total_steps(spec_.max_steps() > 0
                                 ? spec_.max_steps()
                                 : static_cast<std::int64_t>(std::min(by_epochs, 1e18)));
    // The trainer keeps a table with the rate of every step.
    constexpr std::int64_t kMostSteps = 10'000'000;
    if (summary_.total_steps() > kMostSteps) {
      problems_.add("a job can have {} steps; lower max_steps or num_train_epochs", kMostSteps);
    }
  }

  void write_text() {
    const bool new_stop =
        write_text_files(text_folder_, model_folder_, spec_, encoder_.end_tokens(),
                         text_files_path(task_.output_dir()));
    const auto& saved = spec_.modules_to_save();
    const bool head_is_frozen = spec::uses_lora(spec_) && !spec_.has_adapter_name_or_path() &&
                                std::count(saved.begin(), saved.end(), "lm_head") == 0;
    if (new_stop && head_is_frozen && spec_.has_train_file()) {
      reporter_.warn(
          "answers end with a token that this model does not stop at, and its embeddings are "
          "frozen; "
          "if it was never trained, add lm_head and the embeddings to modules_to_save");
    }
    if (spec_.has_chat_template_kwargs() && !encoder_.used_template()) {
      reporter_.warn("chat_template_kwargs has no effect: no row goes through a chat template");
    }
  }

  void summarise_model() {
    const std::int64_t count = shapes::parameter_count(model_);
    const bool trains_all = spec_.has_train_file() && !spec::uses_lora(spec_);
    const bool may_be_half = spec_.dtype() != "fp32";
    summary_.set_parameter_count(count);
    summary_.set_min_device_bytes(trains_all
                                      ? shapes::resident_bytes(0, count, 4)
                                      : shapes::resident_bytes(count, 0, may_be_half ? 2 : 4));
  }

  const Task& task_;
  const v1::JobSpec& spec_;
  Reporter& reporter_;
  std::stop_token stop_;
  fs::path model_folder_;
  shapes::ModelConfig model_;
  fs::path text_folder_;
  Encoder encoder_;
  Problems problems_;
  v1::Summary summary_;
};

}  // namespace

v1::Summary prepare(const Task& task, Reporter& reporter, const std::stop_token& stop) {
  return Preparation(task, reporter, stop).run();
}

}  // namespace hone::data
