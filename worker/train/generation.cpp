#include "worker/train/generation.h"

#include "data/prepare.h"
#include "data/speller.h"
#include "worker/train/arithmetic.h"
#include "worker/train/search.h"

namespace hone::train {

void run_generation(const Task& task, Reporter& reporter, KeptWeights& kept) {
  const parallel::Ranks alone;
  const Compute compute = agree_on(configure_compute(task), alone);
  JobModel model(task, compute, alone, kept, reporter);
  const shapes::ModelConfig& config = model.network().config();
  const fs::path text = data::text_files_path(task.prepared_dir());
  const data::Speller speller(text, config.model_type);
  const data::TokenFile file(data::tokens_path(task.prepared_dir(), data::kPrompts));
  std::vector<Ids> prompts;
  for (const data::ExampleView& prompt : file.examples()) prompts.push_back(prompt.ids);

  const std::vector<Answer> answers =
      search(model.engine(), prompts, data::read_decoding(text, config, task.job()),
             Fitter(task, model, compute, reporter).layout().tokens_per_pass, 0);
  for (std::int32_t row = 0; const Answer& answer : answers) {
    v1::Event event;
    v1::Event::Completion& completion = *event.mutable_completion();
    completion.set_row(row++);
    completion.mutable_token_ids()->Add(answer.tokens.begin(), answer.tokens.end());
    completion.set_stopped(!answer.is_cut);
    // A model with an encoder writes the codes of languages, and padding.
    if (speller.has_words())
      completion.set_text(speller.text_of(answer.without_end_token(), data::Speller::Side::kTarget,
                                          !config.encoder));
    reporter.event(event);
  }
}

}  // namespace hone::train
