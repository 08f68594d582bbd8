#include "worker/generate/generation.h"

#include "data/prepare/prepare.h"
#include "data/tokenizers/any_tokenizer.h"
#include "worker/engine/layout_chooser.h"
#include "worker/generate/search.h"

namespace hone::train {

void run_generation(const Task& task, Reporter& reporter, KeptWeights& kept) {
  const parallel::Ranks alone;
  const Device device = agree_on(configure_device(task), alone);
  LoadedModel model(task, device, alone, kept, reporter);
  const arch::Architecture& config = model.network().architecture();
  const fs::path text = data::text_files_path(task.prepared_dir());
  const data::AnyTokenizer tokenizer(text, config.tokenizer);
  const data::TokenFile file(data::tokens_path(task.prepared_dir(), data::kPrompts));
  std::vector<Ids> prompts;
  for (const data::Example& prompt : file.examples()) prompts.push_back(prompt.ids);

  const std::vector<Answer> answers =
      search(model.engine(), prompts, data::read_decoding(text, config, task.job()),
             LayoutChooser(task, model, device, reporter).layout().tokens_per_pass, 0);
  for (std::int32_t row = 0; const Answer& answer : answers) {
    v1::Event event;
    v1::Event::Completion& completion = *event.mutable_completion();
    completion.set_row(row++);
    completion.mutable_token_ids()->Add(answer.tokens.begin(), answer.tokens.end());
    completion.set_stopped(!answer.is_cut);
    // A model with an encoder writes the codes of languages, and padding.
    if (tokenizer.has_words())
      completion.set_text(tokenizer.text_of(answer.without_end_token(),
                                            data::AnyTokenizer::Side::kTarget, !config.seq2seq));
    reporter.event(event);
  }
}

}  // namespace hone::train
