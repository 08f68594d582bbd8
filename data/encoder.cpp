#include "data/encoder.h"

#include <algorithm>

namespace hone::data {
namespace {

std::string string_field(const Json& row, const std::string& field) {
  if (!row[field].is_string()) refuse("{} must be a string, got {}", field, row[field].type_name());
  return row[field];
}

std::vector<std::int64_t> integers(const Json& row, const std::string& field) {
  const Json& list = row[field];
  if (!list.is_array() || list.empty() || !std::ranges::all_of(list, &Json::is_number_integer)) {
    refuse("{} must be a list of whole numbers", field);
  }
  return list;
}

[[noreturn]] void refuse_shape(const Json& row, const std::string& expected) {
  std::vector<std::string> fields;
  for (const auto& [key, value] : row.items()) {
    if (!value.is_null()) fields.push_back(key);
  }
  refuse("expected {}; the row has [{}]", expected, fmt::join(fields, ", "));
}

}  // namespace

Encoder::Encoder(const std::filesystem::path& folder, const shapes::ModelConfig& model,
                 const v1::JobSpec& spec, std::int64_t now)
    : spec_(spec), vocab_size_(model.vocab_size), now_(now) {
  if (has_tokenizer(folder)) {
    const auto& definition =
        tokenizer_.emplace(read_tokenizer(folder, model.model_type)).definition();
    const auto end = definition.named_tokens.find("eos_token");
    if (end != definition.named_tokens.end()) end_token_ = end->second;
    template_source_ = definition.chat_template;
  }
  if (spec.has_chat_template()) template_source_ = template_source(spec.chat_template());
  if (spec.has_eos_token()) {
    checked_id(tokenizer().id_of(spec.eos_token()), "eos_token");
    end_token_ = spec.eos_token();
  }
}

const Tokenizer& Encoder::tokenizer() const {
  if (!tokenizer_) {
    fail(
        Code::kFailedPrecondition,
        "the model has no tokenizer.json, so it takes only rows of input_ids; saving its tokenizer "
        "with transformers writes that file");
  }
  return *tokenizer_;
}

const ChatFormat& Encoder::chat() {
  if (chat_) return *chat_;
  Json variables = tokenizer().definition().named_tokens;
  if (!template_source_) {
    fail(Code::kFailedPrecondition,
         "the model has no chat template; set chat_template to chatml or to a file");
  }
  if (end_token_) variables["eos_token"] = *end_token_;
  if (spec_.has_chat_template_kwargs()) variables.update(Json::parse(spec_.chat_template_kwargs()));
  try {
    return chat_.emplace(ChatTemplate(*template_source_, variables, now_), tokenizer(), end_token_);
  } catch (const Error& error) {
    fail(Code::kFailedPrecondition, "{}", error.what());
  }
}

std::vector<Example> Encoder::examples(const Json& row) {
  if (has(row, "input_ids")) return {from_ids(row)};
  Conversation conversation(row);
  if (has(row, "messages")) {
    conversation.append(row, "messages", true);
    return from_chat(conversation, spec_.assistant_only_loss());
  }
  if (has(row, "prompt") && has(row, "completion")) {
    if (is_chat(row["prompt"])) {
      conversation.append(row, "prompt", false, "user");
      conversation.append(row, "completion", true, "assistant");
      return from_chat(conversation, spec_.completion_only_loss());
    }
    const std::string prompt = string_field(row, "prompt");
    const std::string completion = string_field(row, "completion");
    return {spec_.completion_only_loss() ? from_text(prompt, completion)
                                         : from_text("", prompt + completion)};
  }
  if (has(row, spec_.dataset_text_field())) {
    return {from_text("", string_field(row, spec_.dataset_text_field()))};
  }
  refuse_shape(row, fmt::format("messages, prompt with completion, {} (see dataset_text_field), "
                                "or input_ids",
                                spec_.dataset_text_field()));
}

std::vector<std::int32_t> Encoder::prompt(const Json& row) {
  if (has(row, "input_ids")) return from_ids(row).ids;
  const std::string field = has(row, "messages") ? "messages" : "prompt";
  if (!has(row, field)) refuse_shape(row, "prompt, messages or input_ids");
  if (!is_chat(row[field])) return tokenise({string_field(row, field), {}}, true).ids;
  Conversation conversation(row);
  conversation.append(row, field, false, "user");
  return tokenise({chat().prompt(conversation), {}}, false).ids;
}

std::vector<std::int32_t> Encoder::end_tokens() const {
  std::vector<std::int32_t> ids;
  if (chat_) ids.push_back(tokenizer().id_of(chat_->end_of_turn()));
  if (end_token_ && (used_end_token_ || spec_.has_eos_token())) {
    ids.push_back(tokenizer().id_of(*end_token_));
  }
  return ids;
}

// A template writes its own start token, so the tokenizer adds none.
std::vector<Example> Encoder::from_chat(const Conversation& conversation, bool answers_only) {
  if (!answers_only) return {tokenise(chat().mark_everything(conversation), false)};
  std::vector<Example> examples;
  for (const MarkedText& marked : chat().mark_answers(conversation)) {
    examples.push_back(tokenise(marked, false));
  }
  return examples;
}

Example Encoder::from_text(const std::string& prompt, const std::string& completion) {
  const std::string text = prompt + completion;
  Example example = tokenise({text, {{prompt.size(), text.size()}}}, true);
  if (!end_token_) return example;

  used_end_token_ = true;
  const std::int32_t end = checked_id(tokenizer().id_of(*end_token_), "the tokenizer");
  if (example.ids.empty() || example.ids.back() != end) {
    example.ids.push_back(end);
    example.labels.push_back(end);
  }
  example.labels.back() = end;
  // The text may already open with the start token that the tokenizer has just added.
  const auto& named = tokenizer().definition().named_tokens;
  if (named.contains("bos_token") && text.starts_with(named.at("bos_token")) &&
      example.ids.size() > 2 && example.ids[0] == example.ids[1]) {
    example.ids.erase(example.ids.begin());
    example.labels.erase(example.labels.begin());
  }
  return example;
}

Example Encoder::from_ids(const Json& row) const {
  Example example;
  for (const std::int64_t id : integers(row, "input_ids")) {
    example.ids.push_back(checked_id(id, "input_ids"));
  }
  const auto beside_ids = [&](const char* field) {
    std::vector<std::int64_t> values = integers(row, field);
    if (values.size() != example.ids.size()) {
      refuse("{} has {} values, but input_ids has {}", field, values.size(), example.ids.size());
    }
    return values;
  };
  for (const std::int64_t label : beside_ids(has(row, "labels") ? "labels" : "input_ids")) {
    example.labels.push_back(label == kNoLabel ? kNoLabel : checked_id(label, "labels"));
  }
  for (const auto& [field, applies] : {std::pair("completion_mask", spec_.completion_only_loss()),
                                       std::pair("assistant_masks", spec_.assistant_only_loss())}) {
    if (!applies || !has(row, field)) continue;
    for (std::size_t at = 0; const std::int64_t learnt : beside_ids(field)) {
      if (learnt == 0) example.labels[at] = kNoLabel;
      ++at;
    }
  }
  if (!has(row, "attention_mask")) return example;

  Example unpadded;
  for (std::size_t at = 0; const std::int64_t attended : beside_ids("attention_mask")) {
    if (attended != 0) {
      unpadded.ids.push_back(example.ids[at]);
      unpadded.labels.push_back(example.labels[at]);
    }
    ++at;
  }
  return unpadded;
}

Example Encoder::tokenise(const MarkedText& marked, bool add_special_tokens) const {
  Example example;
  for (const Token& token : tokenizer().encode(marked.text, add_special_tokens)) {
    const bool learnt = std::ranges::any_of(marked.learnt, [&](const Span& span) {
      return token.source.end > span.begin && token.source.begin < span.end;
    });
    example.ids.push_back(checked_id(token.id, "the tokenizer"));
    example.labels.push_back(learnt ? token.id : kNoLabel);
  }
  return example;
}

std::int32_t Encoder::checked_id(std::int64_t id, const char* source) const {
  if (id < 0 || id >= vocab_size_) {
    refuse("{} gives the token {}, but the model's embeddings have {} rows", source, id,
           vocab_size_);
  }
  return static_cast<std::int32_t>(id);
}

}  // namespace hone::data
