#include "data/prepare/new_tokens.h"

#include <fmt/ranges.h>

#include <set>

#include "common/base/proto_json.h"
#include "common/base/text.h"
#include "common/spec/adapters.h"
#include "common/spec/data_parts.h"
#include "common/spec/resolve.h"
#include "data/chat/text_files.h"
#include "data/examples/token_file.h"
#include "data/prepare/job_model.h"
#include "data/prepare/report.h"
#include "data/tokenizers/added_tokens.h"
#include "data/tokenizers/any_tokenizer.h"
#include "hone/internal/checkpoint.pb.h"

namespace hone::data {
namespace {

fs::path new_tokens_path(const Task& task) { return prepared_folder(task) / "new_tokens.json"; }

fs::path stored_text_folder(const Task& task) {
  const auto adapter = find_input(task, spec::kAdapterKey);
  return adapter && AnyTokenizer::can_spell(*adapter) ? *adapter : model_description(task);
}

void write_new_tokens(const Task& task, const arch::NewTokens& tokens) {
  const std::set ids(tokens.to_learn.begin(), tokens.to_learn.end());
  internal::NewTokens stored;
  stored.set_first_fresh(tokens.first_fresh);
  stored.set_end_of_fresh(tokens.end_of_fresh);
  stored.mutable_to_learn()->Add(ids.begin(), ids.end());
  write_message(new_tokens_path(task), stored);
}

// A tokenizer may have had more tokens than its model has rows, and those get rows too.
arch::NewTokens grow_vocabulary(const Task& task, const arch::Architecture& model,
                                Reporter& reporter) {
  const v1::JobSpec& spec = task.job().spec();
  if (!has_tokenizer(stored_text_folder(task)))
    refuse("new tokens need a model with a tokenizer that can grow, which this one lacks");
  std::vector<AddedToken> tokens;
  for (const std::string& text : spec.added_tokens()) tokens.push_back({text, false});
  for (const std::string& text : spec.additional_special_tokens()) tokens.push_back({text, true});
  const fs::path folder = text_folder_of(task);
  write_text_files(stored_text_folder(task), model_description(task), {}, {}, folder);
  const std::int64_t first =
      std::min<std::int64_t>(grow_tokenizer(folder, model.tokenizer, tokens), model.vocab_size());
  const std::int64_t end = std::ranges::max(tokens, {}, &AddedToken::id).id + 1;

  if (spec.has_adapter_name_or_path()) {
    if (end > first)
      refuse(
          "an adapter that has been trained cannot take the new token {:?}; export it as "
          "merged, and train a new one",
          std::ranges::max(tokens, {}, &AddedToken::id).text);
    reporter.warn(
        "the tokenizer has all the new tokens, and the adapter's config says whose rows are "
        "trained");
    return {};
  }
  arch::NewTokens grown = end > first ? arch::NewTokens{first, end} : arch::NewTokens();
  for (const AddedToken& token : tokens) grown.to_learn.push_back(token.id);
  for (std::int64_t id = first; id < end; ++id)
    grown.to_learn.push_back(static_cast<std::int32_t>(id));
  const auto known =
      std::ranges::count_if(tokens, [&](const AddedToken& token) { return token.id < first; });
  reporter.info("the vocabulary gains {}{}", counted(std::ssize(tokens) - known, "token"),
                known > 0 ? fmt::format(", and had {} more already", known) : "");
  return grown;
}

}  // namespace

fs::path text_folder_of(const Task& task) {
  return spec::adds_tokens(task.job().spec()) ? prepared_folder(task) / "vocabulary"
                                              : stored_text_folder(task);
}

void settle_new_tokens(const Task& task, Reporter& reporter) {
  const v1::JobSpec& spec = task.job().spec();
  const std::vector<std::int32_t> listed = spec::listed_token_ids(spec);
  if (!spec::adds_tokens(spec) && listed.empty()) return;
  const arch::Architecture model = read_job_model(task);
  arch::NewTokens tokens =
      spec::adds_tokens(spec) ? grow_vocabulary(task, model, reporter) : arch::NewTokens();
  const std::int64_t rows = std::max(model.vocab_size(), tokens.end_of_fresh);
  for (const std::int32_t id : listed) {
    if (id >= rows) refuse("trainable_token_indices: {} is past the model's {} tokens", id, rows);
    tokens.to_learn.push_back(id);
  }
  write_new_tokens(task, tokens);
}

void learn_template_tokens(const Task& task, const arch::Architecture& model,
                           std::span<const std::int32_t> end_tokens, Reporter& reporter) {
  const Tokenizer tokenizer(read_tokenizer(text_files_path(task.output_dir()), model.tokenizer));
  const TokenizerDefinition& definition = tokenizer.definition();
  std::vector<bool> occurs(model.vocab_size());
  for_each_example(MappedFile(tokens_path(task.output_dir(), spec::kTrainKey)),
                   [&](const Example& example) {
                     for (const std::int32_t id : example.ids) {
                       if (id >= 0) occurs[id] = true;
                     }
                     return true;
                   });
  std::set ids(end_tokens.begin(), end_tokens.end());
  for (const AddedToken& token : added_tokens_of(tokenizer)) {
    const bool is_mentioned =
        !stripped(token.text).empty() &&
        std::ranges::any_of(definition.chat_templates, [&](const auto& entry) {
          return entry.second.find(token.text) != std::string::npos;
        });
    if ((token.is_special || is_mentioned) && token.id < model.vocab_size() && occurs[token.id])
      ids.insert(token.id);
  }
  for (const char* role : {"bos_token", "unk_token"}) {
    if (definition.named_tokens.contains(role))
      ids.erase(tokenizer.id_of(definition.named_tokens.at(role)));
  }
  for (const std::int32_t id : read_stop_tokens(model_description(task))) ids.erase(id);

  arch::NewTokens tokens = model.new_tokens;
  std::vector<std::string> texts;
  for (const std::int32_t id : ids) {
    tokens.to_learn.push_back(id);
    texts.push_back(without_controls(tokenizer.decode({&id, 1}, /*keep_special_tokens=*/true)));
  }
  write_new_tokens(task, tokens);
  reporter.info(
      "the model does not stop at the end of these answers yet, so the adapter also trains the "
      "rows of {}",
      fmt::join(texts, ", "));
}

std::optional<arch::NewTokens> read_new_tokens(const Task& task) {
  const v1::JobSpec& spec = task.job().spec();
  if (!(spec::trains(spec) || spec::adds_tokens(spec)) || !fs::exists(new_tokens_path(task)))
    return std::nullopt;
  internal::NewTokens stored;
  read_message(new_tokens_path(task), stored);
  return {{stored.first_fresh(),
           stored.end_of_fresh(),
           {stored.to_learn().begin(), stored.to_learn().end()}}};
}

}  // namespace hone::data
