#include "worker/train/rollouts/rewards.h"

#include "common/base/progress.h"
#include "common/spec/resolve.h"
#include "data/prepare/frozen_models.h"
#include "data/prepare/new_tokens.h"
#include "worker/engine/scoring.h"

namespace hone::train {
namespace {

// Of the answers in one message. A group is divided only if it has several times that by itself.
constexpr std::size_t kUsualBytes = 2 << 20;

// Runs it, and says in any refusal whose it is and which row it is about.
template <class Work>
auto blaming(const std::string& source, const std::function<std::string()>& place, Work work) try {
  return work();
} catch (const Error& error) {
  fail(error.code(), "{}, on an answer to {}: {}", source, place(), error.what());
}

void append_scores(const v1::Scores& more, v1::Scores& all) {
  for (int at = 0; at < more.columns_size(); ++at) {
    auto& values =
        *(at < all.columns_size() ? all.mutable_columns(at) : all.add_columns())->mutable_values();
    const int first = values.size();
    values.MergeFrom(more.columns(at).values());
    for (const int number : more.columns(at).abstentions()) values[first + number] = NAN;
  }
}

// The answer is never a field by itself, where it could be taken for JSON.
Json row_to_score(data::RewardRow row, const std::string& answer, bool as_chat) {
  const auto message = [](const char* role, const Json& text) {
    return Json::array({{{"role", role}, {"content", text}}});
  };
  Json& prompt = row.asked["prompt"];
  if (!as_chat) {
    const Json& text = prompt.is_string() ? prompt : row.fields["prompt"];
    if (!text.is_string())
      refuse("it has no chat template, so the prompts must be texts, and not messages");
    return {{"prompt", text.get<std::string>() + answer}, {"completion", ""}};
  }
  if (prompt.is_string()) prompt = message("user", prompt);
  row.asked["completion"] = message("assistant", answer);
  return row.asked;
}

// Two functions may have one name, as lambdas do.
void number_namesakes(std::vector<RewardColumn>& columns) {
  std::map<std::string, int> counts;
  for (RewardColumn& column : columns) {
    if (const int count = ++counts[column.name]; count > 1)
      column.name += fmt::format("_{}", count);
  }
}

}  // namespace

Rewards::Rows::Rows(const fs::path& prepared, const std::string& key)
    : texts_(nlohmann::json::parse(read_file(data::references_path(prepared, key)))),
      part_(data::find_part(data::read_report(prepared), key)) {}

data::RewardRow Rewards::Rows::at(std::int32_t place) const {
  Json both = Json::parse(texts_.at(std::to_string(place)).get_ref<const std::string&>());
  return {std::move(both[0]), std::move(both[1])};
}

std::string Rewards::Rows::describe(std::int32_t place) const {
  const std::string file =
      part_.files_size() == 1 ? fs::path(part_.files(0).name()).filename().string() + ", " : "";
  return file + data::describe_places(part_, {place});
}

Rewards::Rewards(const Task& task, const FrozenModel* model, const parallel::Ranks& ranks,
                 const LayoutChooser& layouts, Reporter& reporter)
    : task_(task),
      model_(model),
      ranks_(ranks),
      layouts_(layouts),
      reporter_(reporter),
      graders_(data::make_graders(task.job().spec())) {
  if (!model) return;
  tokenizer_.emplace(data::text_folder_of(model->task()), model->engine().model.architecture(),
                     model->task().job().spec(),
                     data::RowTokenizer::Settings{.now = task.job().create_time().seconds(),
                                                  .reading = data::Reading::kToScore});
}

std::vector<RewardColumn> Rewards::of(const std::string& key, std::span<const Answer> answers,
                                      std::int64_t step) {
  const v1::JobSpec& spec = task_.job().spec();
  const Rows& rows = rows_.try_emplace(key, task_.prepared_dir(), key).first->second;
  std::vector<RewardColumn> columns;
  for (const data::Grader& grader : graders_) {
    std::vector<double>& values = columns.emplace_back(grader.name).values;
    for (const Answer& answer : answers) {
      values.push_back(blaming(
          "the grader " + grader.name, [&] { return rows.describe(answer.place); },
          [&] {
            const double reward = grader.grade({rows.at(answer.place).fields, answer.text});
            if (!std::isfinite(reward)) refuse("it gave {}", reward);
            return reward;
          }));
      note_progress();
    }
  }
  if (model_)
    columns.push_back({(fs::path(spec.reward_model_name_or_path()) / "").parent_path().filename(),
                       ask_model(rows, answers, step)});
  if (spec::needs_scorer(spec)) {
    const std::optional<v1::Scores> own =
        ranks_.rank() == 0 ? ask_scorer(rows, answers, step) : std::nullopt;
    v1::Scores scores;
    scores.ParseFromString(ranks_.host.exchange(own ? own->SerializeAsString() : "").front());
    if (scores.columns().empty()) throw LacksScorer();
    for (auto column = scores.columns().begin();
         const std::string& name : spec::scorer_columns(spec)) {
      columns.push_back({name, {column->values().begin(), column->values().end()}});
      ++column;
    }
  }
  number_namesakes(columns);
  return columns;
}

std::vector<double> Rewards::ask_model(const Rows& rows, std::span<const Answer> answers,
                                       std::int64_t step) const {
  const arch::Architecture& model = model_->engine().model.architecture();
  std::vector<data::TokenizedRow> texts;
  for (const Answer& answer : answers) {
    data::TokenizedRow& text = texts.emplace_back(blaming(
        "the reward model", [&] { return rows.describe(answer.place); },
        [&] {
          const Json row =
              row_to_score(rows.at(answer.place), answer.text, tokenizer_->has_template());
          return tokenizer_
              ->encode(tokenizer_->form().read_one(row.get_ref<const data::TypedRow&>()))
              .examples.front();
        }));
    // What does not fit goes from the prompt's start, after a token that may be pooled.
    if (const std::int64_t excess = std::ssize(text.ids) - model.context;
        excess > 0 && model.limits_positions()) {
      text.ids.erase(text.ids.begin() + 1, text.ids.begin() + 1 + excess);
      text.labels.resize(text.ids.size());
    }
  }
  const std::vector<data::Example> examples = data::examples_in(texts);
  const Tensor scores = layouts_.run_evaluation(step, examples, [&](arch::Layout layout) {
    if (layout.sharing.is_on) layout.sharing = arch::Sharing::of(model);
    return classify(model_->engine(), examples, layout)
        .select(1, 0)
        .to(at::kCPU, at::kDouble)
        .contiguous();
  });
  const std::span values(scores.const_data_ptr<double>(), answers.size());
  for (std::size_t at = 0; at < values.size(); ++at) {
    if (!std::isfinite(values[at]))
      fail(Code::kFailedPrecondition, "the reward model gave {} for an answer to {}", values[at],
           rows.describe(answers[at].place));
  }
  return {values.begin(), values.end()};
}

std::optional<v1::Scores> Rewards::ask_scorer(const Rows& rows, std::span<const Answer> answers,
                                              std::int64_t step) const {
  v1::Scores all;
  for (auto next = answers.begin(); next != answers.end();) {
    v1::Rollouts rollouts;
    rollouts.set_id(random_id());
    rollouts.set_step(step);
    for (std::size_t bytes = 0; next != answers.end(); ++next) {
      const bool opens_group = bytes == 0 || next->place != std::prev(next)->place;
      if (bytes > (opens_group ? 1 : 4) * kUsualBytes) break;
      if (opens_group) {
        v1::Rollouts::Group& group = *rollouts.add_groups();
        group.set_row(rows.at(next->place).fields.dump());
        group.set_place(rows.describe(next->place));
        bytes += group.ByteSizeLong();
      }
      v1::Rollouts::Answer& answer = *rollouts.mutable_groups()->rbegin()->add_answers();
      answer.set_text(next->text);
      answer.mutable_token_ids()->Add(next->tokens.begin(), next->tokens.end());
      bytes += answer.ByteSizeLong();
    }
    const std::optional<v1::Scores> scores = reporter_.request_scores(rollouts);
    if (!scores) return std::nullopt;
    append_scores(*scores, all);
  }
  return all;
}

}  // namespace hone::train
