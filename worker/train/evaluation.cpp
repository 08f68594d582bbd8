#include "worker/train/evaluation.h"

#include <absl/strings/str_replace.h>

#include "arch/trained.h"
#include "common/base/stopwatch.h"
#include "common/base/text.h"
#include "common/spec/resolve.h"
#include "data/generation/scores.h"
#include "data/prepare/report.h"
#include "worker/generate/answers.h"
#include "worker/train/passes.h"

namespace hone::train {
namespace {

constexpr std::size_t kSamples = 3;
// Of the end of a sample's prompt, and the start of its answers.
constexpr std::size_t kShownTokens = 100;

std::string on_one_line(std::string_view text) {
  return absl::StrReplaceAll(std::string(text), {{"\n", " "}, {"\r", " "}});
}

}  // namespace

Evaluator::Evaluator(const Task& task, const Engine& engine, const Objective& objective,
                     Rollouts* rollouts, const LayoutChooser& layouts, Reporter& reporter)
    : task_(task),
      engine_(engine),
      measured_(spec::method_of(task.job().spec()) == spec::Method::kSft
                    ? make_measured_cross_entropy(task.job().spec())
                    : nullptr),
      objective_(measured_ ? *measured_ : objective),
      rollouts_(rollouts),
      layouts_(layouts),
      reporter_(reporter) {
  if (!task.job().spec().predict_with_generate()) return;
  const fs::path text = data::text_files_path(task.prepared_dir());
  decoding_ = data::read_decoding(text, engine.model.architecture(), task.job());
  tokenizer_.emplace(text, engine.model.architecture().tokenizer);
}

Metrics Evaluator::validate(std::int64_t step) const {
  Metrics metrics;
  for (const spec::DataPart& part : spec::validation_parts(task_.job().spec()))
    metrics.merge(measure(part, step));
  return metrics;
}

Metrics Evaluator::measure(const spec::DataPart& part, std::int64_t step) const {
  const std::string& key = part.key;
  const Stopwatch watch;
  const data::TokenFile file(data::tokens_path(task_.prepared_dir(), key));
  const Examples examples = file.examples();
  const bool has_only_prompts = spec::reads_prompts(task_.job().spec());
  const Written written = has_only_prompts ? rollouts_->write(key, examples, step) : Written();
  const std::vector<data::Example> unpacked =
      data::unpack(has_only_prompts ? written.examples : examples);
  StepLoss losses;
  const auto attempt = [&](const arch::Layout& layout) {
    losses =
        evaluate_loss(engine_, objective_, unpacked, layout,
                      arch::balancing_weight(engine_.model.architecture(), task_.job().spec()));
    return losses.total;
  };
  const auto loss = layouts_.run_evaluation(step, unpacked, attempt).item<double>();
  if (!std::isfinite(loss) && layouts_.settings().dtype() == "fp16")
    fail(Code::kFailedPrecondition,
         "the model overflows fp16, and its loss is not finite; use bf16 or fp32");

  Metrics figures = decoding_ ? score_answers(examples, key, step) : written.metrics;
  if (losses.figures.defined())
    figures.merge(objective_.metrics(losses.figures.cpu().to(at::kDouble), /*is_evaluation=*/true));
  if (measured_ &&
      data::find_part(data::read_report(task_.prepared_dir()), key).rows_with_calls() > 0)
    figures.merge(held_out_.score_calls(unpacked));
  figures["loss"] = loss;
  if (losses.balancing.defined()) figures["aux_loss"] = losses.balancing.item<double>();
  figures["runtime"] = watch.seconds();
  figures["samples_per_second"] = static_cast<double>(examples.size()) / figures["runtime"];
  Metrics metrics;
  for (const auto& [name, value] : figures) metrics[part.prefix + name] = value;
  return metrics;
}

Metrics Evaluator::score_answers(Examples examples, const std::string& key,
                                 std::int64_t step) const {
  std::vector<Request> requests;
  std::vector<Ids> references;
  for (const data::Example& example : examples) {
    auto [prompt, reference] = example.question_and_answer();
    if (std::ranges::count(decoding_->end_tokens, reference.back()) > 0)
      reference = reference.first(reference.size() - 1);
    requests.push_back({prompt, &*decoding_});
    references.push_back(reference);
  }
  const std::vector<Answer> answers = answer_all(engine_, requests, layouts_.generation_limits());

  const auto spell = [&](Ids ids) { return std::string(stripped(tokenizer_->text_of(ids))); };
  const auto opening = [&](Ids ids) {
    return on_one_line(spell(ids.first(std::min(ids.size(), kShownTokens))));
  };
  // A tokenizer may not give a target back as it was written.
  const fs::path written_file = data::references_path(task_.prepared_dir(), key);
  const auto written =
      parse_object<nlohmann::json>(fs::exists(written_file) ? read_file(written_file) : "{}", "");
  std::vector<data::ScoredAnswer> corpus;
  std::string lines;
  double tokens = 0;
  for (std::size_t row = 0; row < answers.size(); ++row) {
    const std::string reference =
        written.value(std::to_string(examples[row].place), spell(references[row]));
    corpus.push_back({spell(answers[row].without_end_token()), std::string(stripped(reference))});
    lines += on_one_line(corpus.back().answer) + "\n";
    tokens += static_cast<double>(answers[row].tokens.size());
    if (row >= kSamples) continue;
    std::vector<std::int32_t> words;
    std::ranges::remove_copy_if(requests[row].prompt, std::back_inserter(words), data::is_image_id);
    const Ids asked = Ids(words).last(std::min(words.size(), kShownTokens));
    reporter_.info_at(step, "sample {}: {}\n  answer:   {}\n  expected: {}", row + 1,
                      on_one_line(tokenizer_->text_of(asked, data::AnyTokenizer::Side::kSource)),
                      opening(answers[row].without_end_token()),
                      references[row].size() > kShownTokens ? opening(references[row])
                                                            : on_one_line(corpus.back().reference));
  }
  if (key == spec::kTestKey)
    write_file(fs::path(task_.output_dir()) / "generated_predictions.txt", lines);

  // transformers' scripts count the decoder's start too, unless it is the padding token.
  const auto& encoder = engine_.model.architecture().seq2seq;
  const double start = encoder && decoding_->decoder_start_token != encoder->pad_token ? 1 : 0;
  return {{"bleu", data::corpus_bleu(corpus)},
          {"chrf", data::corpus_chrf(corpus)},
          {"gen_len", tokens / static_cast<double>(answers.size()) + start}};
}

}  // namespace hone::train
