#include "worker/train/rollouts/rollouts.h"

#include <numeric>

#include "common/spec/resolve.h"
#include "data/prepare/frozen_models.h"
#include "worker/generate/answers.h"
#include "worker/objectives/answer_values.h"
#include "worker/ops/random.h"

namespace hone::train {
namespace {

Metrics metrics_of_lengths(const std::vector<Answer>& answers) {
  std::vector<double> all;
  std::vector<double> ended;
  for (const Answer& answer : answers) {
    all.push_back(static_cast<double>(answer.tokens.size()));
    if (answer.has_end_token) ended.push_back(all.back());
  }
  Metrics metrics = {{"completions/clipped_ratio",
                      1 - static_cast<double>(ended.size()) / static_cast<double>(all.size())}};
  if (ended.empty()) ended = {0};
  for (const auto& [name, lengths] :
       {std::pair<std::string, std::vector<double>>("length", all), {"terminated_length", ended}}) {
    metrics["completions/mean_" + name] =
        std::accumulate(lengths.begin(), lengths.end(), 0.0) / static_cast<double>(lengths.size());
    metrics["completions/min_" + name] = std::ranges::min(lengths);
    metrics["completions/max_" + name] = std::ranges::max(lengths);
  }
  return metrics;
}

data::TokenizedRow joined(Ids prompt, Ids answer) {
  data::TokenizedRow row{{prompt.begin(), prompt.end()},
                         std::vector(prompt.size(), data::kNoLabel)};
  for (auto* list : {&row.ids, &row.labels})
    list->insert(list->end(), answer.begin(), answer.end());
  return row;
}

}  // namespace

Rollouts::Rollouts(const Task& task, const LoadedModel& model, const Device& device,
                   const LayoutChooser& layouts, Reporter& reporter)
    : spec_(task.job().spec()),
      engine_(model.engine()),
      layouts_(layouts),
      decoding_(data::rollout_decoding(data::text_files_path(task.prepared_dir()),
                                       engine_.model.architecture(), spec_,
                                       data::read_report(task.prepared_dir()).max_length())),
      tokenizer_(data::text_files_path(task.prepared_dir()),
                 engine_.model.architecture().tokenizer),
      reference_(FrozenModel::load(data::reference_task(task, model.lora()), device,
                                   engine_.ranks(), reporter)),
      reward_model_(
          FrozenModel::load(data::reward_model_task(task), device, engine_.ranks(), reporter)),
      rewards_(task, reward_model_.get(), engine_.ranks(), layouts, reporter) {}

std::int64_t Rollouts::answers_per_prompt(const std::string& key) const {
  return key != spec::kTrainKey && spec_.has_num_generations_eval()
             ? spec_.num_generations_eval()
             : spec::rounds_of(spec_).answers_per_prompt;
}

Written Rollouts::write(const std::string& key, Examples prompts, std::int64_t step) {
  const bool trains = key == spec::kTrainKey;
  const std::uint64_t seed = ops::derive(ops::derive(decoding_.seed, key), trains ? step : 0);
  const std::size_t group_size = answers_per_prompt(key);
  std::vector<Request> requests;
  for (const data::Example& example : prompts) {
    for (std::size_t answer = 0; answer < group_size; ++answer)
      requests.push_back(
          {example.question_and_answer().first, &decoding_, ops::derive(seed, requests.size())});
  }
  const std::vector<Answer> answers = answer_all(engine_, requests, layouts_.generation_limits());

  Written written;
  written.metrics = metrics_of_lengths(answers);
  std::vector<Rewards::Answer> texts;
  for (std::size_t at = 0; at < answers.size(); ++at) {
    const bool is_masked = spec_.mask_truncated_completions() && !answers[at].has_end_token;
    written.rows.push_back(joined(requests[at].prompt, is_masked ? Ids() : answers[at].tokens));
    texts.push_back({prompts[at / group_size].place, answers[at].tokens,
                     tokenizer_.text_of(answers[at].without_end_token())});
  }
  Advantages advantages;
  if (spec::method_of(spec_) == spec::Method::kGrpo) {
    advantages = find_advantages(spec_, rewards_.of(key, texts, step), group_size);
    written.metrics.merge(advantages.metrics);
    written.has_signal = advantages.has_signal;
    add_values(written, advantages.values, trains && spec::rounds_of(spec_).steps() > 1, step);
  }
  written.examples = data::examples_in(written.rows);
  for (data::Example& example : written.examples) example.place = texts[example.index].place;

  const std::size_t shown =
      spec_.log_completions()
          ? std::min<std::size_t>(spec_.num_completions_to_print(), answers.size())
          : 0;
  for (std::size_t number = 0; number < shown; ++number) {
    const std::size_t at = number * answers.size() / shown;
    v1::Event::Sample& sample =
        written.samples.emplace_back(sample_of(requests[at].prompt, answers[at]));
    if (!advantages.rewards.empty() && !std::isnan(advantages.rewards[at]))
      sample.set_reward(advantages.rewards[at]);
  }
  return written;
}

v1::Event::Sample Rollouts::sample_of(Ids prompt, const Answer& answer) const {
  const auto abridged = [&](Ids ids, std::size_t first, std::size_t last) {
    if (ids.size() <= first + last) return tokenizer_.text_of(ids);
    return fmt::format("{} […] {}", tokenizer_.text_of(ids.first(first)),
                       tokenizer_.text_of(ids.last(last)));
  };
  std::vector<std::int32_t> words;
  std::ranges::remove_copy_if(prompt, std::back_inserter(words), data::is_image_id);
  v1::Event::Sample sample;
  sample.set_prompt(abridged(words, 8, 56));
  sample.set_completion(abridged(answer.without_end_token(), 64, 64));
  return sample;
}

void Rollouts::add_values(Written& written, const std::vector<double>& advantages,
                          bool outlives_weights, std::int64_t step) const {
  const std::vector<data::Example> examples = data::examples_in(written.rows);
  const auto mean_length =
      static_cast<float>(count_labels(examples) / static_cast<double>(examples.size()));
  std::int64_t width = 1;
  for (std::size_t at = 0; data::TokenizedRow & row : written.rows) {
    width = std::max(width, data::count_learnt(row.labels));
    row.values.resize(kAnswerValues);
    row.values[kAdvantage] = static_cast<float>(advantages[at++]);
    row.values[kMeanLength] = mean_length;
  }
  const auto add_log_probs = [&](const Engine& engine, bool without_adapter) {
    const Tensor table = layouts_.run_evaluation(step, examples, [&](const arch::Layout& layout) {
      return score_tokens(engine, examples, layout, width, spec_.temperature(), without_adapter)
          .cpu();
    });
    for (const float* next = table.const_data_ptr<float>();
         data::TokenizedRow & row : written.rows) {
      row.values.insert(row.values.end(), next, next + data::count_learnt(row.labels));
      next += width;
    }
  };
  if (spec_.beta() > 0)
    add_log_probs(reference_ ? reference_->engine() : engine_, /*without_adapter=*/!reference_);
  if (outlives_weights) add_log_probs(engine_, /*without_adapter=*/false);
}

}  // namespace hone::train
