#include "worker/train/generation.h"

#include "data/prepare.h"
#include "data/text_files.h"
#include "data/tokenizer.h"
#include "worker/ops/random.h"
#include "worker/train/job_model.h"
#include "worker/train/objective.h"

namespace hone::train {
namespace {

constexpr std::int64_t kDefaultNewTokens = 256;
// Answers that grow side by side.
constexpr std::size_t kGroupSize = 16;

struct Answer {
  std::int32_t row;
  // The prompt, and then what has been generated.
  std::vector<std::int32_t> tokens;
  std::int64_t prompt_length;
  std::int64_t length_limit;
  std::int64_t cache_start;
  std::int64_t cached = 0;
  bool stopped = false;

  bool done() const { return stopped || std::ssize(tokens) == length_limit; }
};

class Generator {
 public:
  Generator(const Task& task, Reporter& reporter, KeptWeights& kept)
      : job_(task.job()),
        reporter_(reporter),
        compute_(configure_compute(task)),
        model_(task, compute_, kept, reporter),
        prompts_(data::tokens_path(task.prepared_dir(), data::kPrompts)) {
    const fs::path text = data::text_files_path(task.prepared_dir());
    stop_tokens_ = data::read_stop_tokens(text);
    if (data::has_tokenizer(text)) {
      tokenizer_.emplace(data::read_tokenizer(text, model_.decoder().config().model_type));
    }
  }

  void run() {
    const at::NoGradGuard no_gradients;
    for (Examples pass :
         split_into_passes(prompts_.examples(), model_.plan_layout().tokens_per_pass)) {
      for (; pass.size() > kGroupSize; pass = pass.subspan(kGroupSize))
        answer(pass.first(kGroupSize));
      answer(pass);
    }
  }

 private:
  std::int64_t length_limit(std::int64_t prompt_length) const {
    const v1::Generation& settings = job_.generation();
    const std::int64_t most =
        settings.has_max_new_tokens() ? settings.max_new_tokens() : kDefaultNewTokens;
    return std::min(prompt_length + most, job_.spec().has_max_length()
                                              ? job_.spec().max_length()
                                              : model_.decoder().config().context);
  }

  void answer(Examples prompts) {
    std::vector<Answer> answers;
    std::int64_t cache_rows = 0;
    for (const data::ExampleView& prompt : prompts) {
      answers.push_back({.row = prompt.place - 1,
                         .tokens = {prompt.ids.begin(), prompt.ids.end()},
                         .prompt_length = prompt.size(),
                         .length_limit = length_limit(prompt.size()),
                         .cache_start = cache_rows});
      cache_rows += answers.back().length_limit;
    }
    models::KeyValueCache cache = model_.decoder().make_cache(cache_rows);
    while (!std::ranges::all_of(answers, &Answer::done)) extend(answers, cache);
    for (const Answer& answer : answers) report(answer);
  }

  // Adds one token to each answer that is not done.
  void extend(std::vector<Answer>& answers, models::KeyValueCache& cache) const {
    BatchBuilder builder;
    for (const Answer& answer : answers) {
      if (answer.done()) continue;
      builder.add_continuation(std::span(answer.tokens).subspan(answer.cached), answer.cache_start,
                               answer.cached);
    }
    const models::Decoder& model = model_.decoder();
    const Tensor hidden = model.forward(builder.build(compute_.device, &cache).batch);
    const Tensor logits = model.head().forward(hidden, {}).to(at::kCPU, at::kFloat);
    if (!logits.amax(1).isfinite().all().item<bool>()) {
      fail(Code::kFailedPrecondition, "the logits are not finite in {}", compute_.dtype_name());
    }

    for (std::int64_t index = 0; Answer & answer : answers) {
      if (answer.done()) continue;
      answer.cached = std::ssize(answer.tokens);
      const std::uint64_t row_key = ops::derive(ops::derive(0, job_.spec().seed()), answer.row);
      const double draw = std::ldexp(ops::derive(row_key, answer.cached) >> 11, -53);
      answer.tokens.push_back(choose_token(logits[index++], job_.generation(), draw));
      answer.stopped = std::ranges::count(stop_tokens_, answer.tokens.back()) > 0;
    }
  }

  void report(const Answer& answer) const {
    const auto tokens = std::span(answer.tokens).subspan(answer.prompt_length);
    v1::Event event;
    v1::Event::Completion& completion = *event.mutable_completion();
    completion.set_row(answer.row);
    completion.mutable_token_ids()->Add(tokens.begin(), tokens.end());
    completion.set_stopped(answer.stopped);
    if (tokenizer_) {
      completion.set_text(
          tokenizer_->decode(tokens.first(tokens.size() - (answer.stopped ? 1 : 0))));
    }
    reporter_.event(event);
  }

  const v1::Job& job_;
  Reporter& reporter_;
  Compute compute_;
  JobModel model_;
  data::TokenFile prompts_;
  std::vector<std::int32_t> stop_tokens_;
  std::optional<data::Tokenizer> tokenizer_;
};

}  // namespace

std::int32_t choose_token(const Tensor& logits, const v1::Generation& settings, double draw) {
  if (settings.temperature() == 0) return logits.argmax().item<std::int32_t>();

  const std::int64_t most = settings.top_k() > 0 ? settings.top_k() : logits.size(0);
  const auto [sorted, tokens] = logits.topk(std::min(most, logits.size(0)));
  const Tensor running = (sorted.to(at::kDouble) / settings.temperature()).softmax(0).cumsum(0);
  std::span totals(running.const_data_ptr<double>(), running.numel());
  const double top_p = settings.has_top_p() ? settings.top_p() : 1;
  const std::size_t enough = std::ranges::lower_bound(totals, top_p) - totals.begin() + 1;
  totals = totals.first(std::min(enough, totals.size()));
  const auto chosen = std::ranges::lower_bound(totals, draw * totals.back());
  return tokens[chosen - totals.begin()].item<std::int32_t>();
}

void run_generation(const Task& task, Reporter& reporter, KeptWeights& kept) {
  Generator(task, reporter, kept).run();
}

}  // namespace hone::train
