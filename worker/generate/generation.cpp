#include "worker/generate/generation.h"

#include "common/base/proto_json.h"
#include "common/base/stopwatch.h"
#include "common/base/text.h"
#include "common/spec/resolve.h"
#include "data/prepare/prepare.h"
#include "worker/engine/layout_chooser.h"
#include "worker/engine/scoring.h"
#include "worker/generate/answers.h"
#include "worker/ops/random.h"

namespace hone::train {
namespace {

using Completion = v1::Event::Completion;

// So many rows are answered at a time, which bounds what waits in the host's memory.
constexpr std::size_t kRowsAtOnce = 4096;

class Answerer {
 public:
  Answerer(const Task& task, const Engine& engine, const LayoutChooser& layouts)
      : engine_(engine),
        layouts_(layouts),
        tokenizer_(data::text_files_path(task.prepared_dir()),
                   engine.model.architecture().tokenizer),
        decoding_(data::read_decoding(data::text_files_path(task.prepared_dir()),
                                      engine.model.architecture(), task.job())) {}

  // Each prompt's `index` is its row.
  std::vector<Completion> answer(Examples prompts) const {
    const std::int32_t count = std::max(decoding_.sampling.n(), 1);
    std::vector<Request> requests;
    for (const data::Example& prompt : prompts) {
      for (std::int32_t index = 0; index < count; ++index)
        requests.push_back(
            {prompt.ids, &decoding_,
             ops::derive(ops::derive(ops::derive(0, decoding_.seed), prompt.index), index)});
    }
    std::vector<Completion> completions;
    for (std::int32_t at = 0;
         const Answer& found : answer_all(engine_, requests, layouts_.generation_limits())) {
      Completion& completion = completions.emplace_back(spell(found));
      completion.set_row(static_cast<std::int32_t>(prompts[at / count].index));
      completion.set_index(at++ % count);
    }
    return completions;
  }

 private:
  Completion spell(const Answer& answer) const {
    Completion completion;
    completion.mutable_token_ids()->Add(answer.tokens.begin(), answer.tokens.end());
    completion.set_stopped(!answer.is_cut);
    if (tokenizer_.has_words()) {
      // A model with an encoder writes the codes of languages, and padding.
      const std::string text =
          tokenizer_.text_of(answer.without_end_token(), data::AnyTokenizer::Side::kTarget,
                             !engine_.model.architecture().seq2seq);
      completion.set_text(decoding_.stop_strings ? decoding_.stop_strings->cut(text) : text);
    }
    for (const std::vector<TokenChance>& chances : answer.chances) {
      Completion::LogProb& own = *completion.add_logprobs();
      for (const TokenChance& chance : chances) {
        Completion::LogProb& entry = &chance == &chances.front() ? own : *own.add_top_logprobs();
        entry.set_token_id(chance.token);
        entry.set_logprob(chance.log_prob);
      }
    }
    return completion;
  }

  const Engine& engine_;
  const LayoutChooser& layouts_;
  data::AnyTokenizer tokenizer_;
  data::Decoding decoding_;
};

// `scores` is [sides, labels], in fp64 on the host.
Json describe_scores(const data::Example& example, const Tensor& scores,
                     const arch::ScoreHead& head) {
  using enum arch::ScoreHead::Problem;
  Json line = {{"row", example.index}};
  if (head.labels.size() == 1 && head.problem != kMultiLabel) {
    const bool is_pair = data::sequences_of({&example, 1}).size() > 1;
    line[is_pair ? "chosen" : "score"] = scores[0].item<double>();
    if (is_pair) line["rejected"] = scores[1].item<double>();
    return line;
  }
  const Tensor values = head.problem == kSingleLabel  ? scores[0].softmax(0)
                        : head.problem == kMultiLabel ? scores[0].sigmoid()
                                                      : scores[0];
  if (head.problem == kSingleLabel)
    line["label"] = head.labels[values.argmax().item<std::int64_t>()];
  if (head.problem == kMultiLabel) line["labels"] = Json::array();
  for (const double* value = values.const_data_ptr<double>();
       const std::string& label : head.labels) {
    if (head.problem == kMultiLabel && *value > 0.5) line["labels"].push_back(label);
    line["scores"][label] = *value++;
  }
  return line;
}

std::vector<Json> classify_rows(const Engine& engine, const LayoutChooser& layouts, Examples rows) {
  const std::vector<data::Example> examples = data::unpack(rows);
  const Tensor scores = layouts.run_evaluation(0, examples, [&](const arch::Layout& layout) {
    return classify(engine, examples, layout).to(at::kCPU, at::kDouble);
  });
  if (!scores.isfinite().all().item<bool>())
    fail(Code::kFailedPrecondition, "the model's scores are not finite; use bf16 or fp32");
  std::vector<Json> lines;
  for (std::int64_t at = 0; const data::Example& row : rows)
    lines.push_back(describe_scores(row, scores[at++], *engine.model.architecture().score_head));
  return lines;
}

}  // namespace

void run_generation(const Task& task, Reporter& reporter, KeptWeights& kept) {
  const parallel::Ranks alone;
  const Device device = agree_on(configure_device(task), alone);
  const LoadedModel model(task, device, alone, kept, reporter);
  const LayoutChooser layouts(task, model, device, reporter);
  const bool has_file = task.job().spec().has_test_file();
  const data::TokenFile file(
      data::tokens_path(task.prepared_dir(), has_file ? spec::kTestKey : data::kPrompts));
  const std::vector<data::Example> rows = data::unpack(file.examples());
  std::optional<Answerer> answerer;
  if (!model.network().architecture().gives_scores) answerer.emplace(task, model.engine(), layouts);
  if (!has_file) {
    for (const Completion& completion : answerer->answer(rows)) {
      v1::Event event;
      *event.mutable_completion() = completion;
      reporter.event(event);
    }
    return;
  }

  const Stopwatch watch;
  const File output = File::for_writing(fs::path(task.output_dir()) / spec::kPredictionsFile);
  for (std::size_t first = 0; first < rows.size(); first += kRowsAtOnce) {
    const Examples some = Examples(rows).subspan(first, std::min(kRowsAtOnce, rows.size() - first));
    std::vector<Json> lines =
        answerer ? std::vector<Json>() : classify_rows(model.engine(), layouts, some);
    if (answerer)
      std::ranges::transform(answerer->answer(some), std::back_inserter(lines),
                             [](const Completion& completion) { return to_json(completion); });
    std::string text;
    for (const Json& line : lines) text += line.dump() + "\n";
    output.append(text);
    reporter.info("{} of {} took {:.3f} s", first + some.size(), counted(std::ssize(rows), "row"),
                  watch.seconds());
  }
}

}  // namespace hone::train
