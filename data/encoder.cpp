#include "data/encoder.h"

#include <algorithm>
#include <ranges>

#include "common/text.h"
#include "data/built_in_templates.h"
#include "data/pair_rows.h"

namespace hone::data {
namespace {

using Kind = Shape::Kind;

std::vector<std::int64_t> integers(const Json& row, const std::string& field) {
  const Json list = unquoted(row[field]);
  if (!list.is_array() || list.empty() || !std::ranges::all_of(list, &Json::is_number_integer)) {
    refuse("{} must be a list of whole numbers", field);
  }
  return list;
}

void separate_sequences(const std::vector<std::int64_t>& lengths, Example& example) {
  std::int64_t start = 0;
  for (const std::int64_t length : lengths) {
    if (length < 1 || length > std::ssize(example.ids) - start)
      refuse("seq_lengths must add up to the length of input_ids");
    if (start > 0) example.labels[start] = kNewSequence;
    start += length;
  }
}

void note_losses(const Conversation& conversation, const std::vector<MarkedText>& texts,
                 EncodedRow& encoded) {
  const auto is_lost = [&](std::string_view piece) {
    return std::ranges::all_of(texts, [&](const MarkedText& marked) {
      return marked.text.find(piece) == std::string::npos;
    });
  };
  for (std::size_t index = 0; index < conversation.messages.size(); ++index) {
    if (!conversation.learnt[index]) continue;
    const Json& message = conversation.messages[index];
    encoded.has_empty_answer |= !message.contains("tool_calls") &&
                                stripped(message["content"].get_ref<const std::string&>()).empty();
    encoded.lost_reasoning |= is_lost(reasoning_of(message));
  }
  for (const Json& tool : conversation.variables.value("tools", Json::array()))
    encoded.lost_tools |= is_lost(tool_name(tool));
}

bool has_mark(const Json& text) {
  return text.get_ref<const std::string&>().find(kImageMark) != std::string::npos;
}

// Images that a row gives no place go before what it asks.
std::string with_marks(std::string text, const EncodedRow& row) {
  if (has_mark(text)) return text;
  for (std::size_t count = 0; count < row.images.size(); ++count)
    text.insert(0, fmt::format("{}\n", kImageMark));
  return text;
}

Conversation with_marks(Conversation chat, const EncodedRow& row) {
  if (row.images.empty()) return chat;
  std::vector<Json>& messages = chat.messages;
  const auto asker =
      std::ranges::find_if(messages, [](const Json& one) { return one["role"] == "user"; });
  if (asker != messages.end() &&
      std::ranges::none_of(messages, [](const Json& one) { return has_mark(one["content"]); }))
    (*asker)["content"] = with_marks((*asker)["content"].get<std::string>(), row);
  return chat;
}

}  // namespace

Encoder::Encoder(const std::filesystem::path& folder, const shapes::ModelConfig& model,
                 const v1::JobSpec& spec, std::int64_t now)
    : spec_(spec),
      form_(spec, model.vision.has_value()),
      vocab_size_(model.vocab_size),
      now_(now),
      sees_images_(model.vision),
      chat_format_(std::async(std::launch::deferred, &Encoder::make_chat_format, this)) {
  if (model.encoder) {
    pairs_.emplace(folder, model, spec);
    return;
  }
  if (has_tokenizer(folder)) {
    const auto& definition =
        tokenizer_.emplace(read_tokenizer(folder, model.model_type)).definition();
    const auto end = definition.named_tokens.find("eos_token");
    if (end != definition.named_tokens.end()) end_token_ = end->second;
    template_source_ = definition.chat_template;
    const std::string mark(kImageMark);
    if (model.vision && (!definition.added_tokens.contains(mark) ||
                         tokenizer_->id_of(mark) != model.vision->image_token))
      refuse("the tokenizer does not give {} the image_token_index of config.json", mark);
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

ChatFormat Encoder::make_chat_format() const {
  Json variables = tokenizer().definition().named_tokens;
  if (!template_source_) {
    fail(Code::kFailedPrecondition,
         "the rows are chats, and there is no chat template; set chat_template to {} or a file",
         fmt::join(std::views::keys(built_in_templates()), ", "));
  }
  if (end_token_) variables["eos_token"] = *end_token_;
  if (spec_.has_chat_template_kwargs()) variables.update(Json::parse(spec_.chat_template_kwargs()));
  try {
    return {ChatTemplate(*template_source_, variables, now_, sees_images_), tokenizer(),
            end_token_};
  } catch (const Error& error) {
    fail(Code::kFailedPrecondition, "{}", error.what());
  }
}

bool Encoder::is_chat(const Row& row) const {
  const Kind kind = row.shape->kind;
  if (kind != Kind::kCompletion) return kind != Kind::kTokenIds && kind != Kind::kText;
  return template_source_ || row.fields["prompt"].is_array() || row.fields.contains("system");
}

std::vector<std::int32_t> Encoder::source_of(const Row& row, bool& is_cut) const {
  if (row.shape->kind == Kind::kCompletion) {
    const std::string& text = row.fields["prompt"].get_ref<const std::string&>();
    if (stripped(std::string_view(text).substr(spec_.source_prefix().size())).empty())
      refuse("its source is empty");
    return pairs_->source(text, is_cut);
  }
  if (row.shape->kind != Kind::kTokenIds) {
    refuse(
        "a model with an encoder takes pairs, and this row is {}; name its columns with "
        "text_column and summary_column",
        row.shape->name);
  }
  const std::vector<std::int64_t> ids = integers(row.fields, "input_ids");
  const std::vector<std::int64_t> mask = row.fields.contains("attention_mask")
                                             ? integers(row.fields, "attention_mask")
                                             : std::vector<std::int64_t>(ids.size(), 1);
  if (mask.size() != ids.size())
    refuse("attention_mask has {} values, but input_ids has {}", mask.size(), ids.size());
  std::vector<std::int64_t> attended;
  for (std::size_t at = 0; at < ids.size(); ++at) {
    if (mask[at] != 0) attended.push_back(ids[at]);
  }
  return pairs_->source(attended, is_cut);
}

void Encoder::add_pair(const Row& row, bool held_out, EncodedRow& encoded) const {
  const std::vector<std::int32_t> source = source_of(row, encoded.source_is_cut);
  if (row.shape->kind == Kind::kTokenIds) {
    if (!row.fields.contains("labels"))
      refuse("a model with an encoder needs labels beside input_ids");
    encoded.examples = {pairs_->join(
        source, pairs_->target(integers(row.fields, "labels"), held_out, encoded.is_cut))};
    return;
  }
  const std::string& text = row.fields["completion"].get_ref<const std::string&>();
  encoded.has_empty_answer = stripped(text).empty();
  encoded.examples = {pairs_->join(source, pairs_->target(text, held_out, encoded.is_cut))};
}

EncodedRow Encoder::begin(Row& row) const {
  EncodedRow encoded{row.shape, std::move(row.unused)};
  if (!sees_images_) return encoded;
  for (ImageReference& image : take_images(row)) encoded.images.push_back({std::move(image)});
  return encoded;
}

// A template writes its own start token. Only a processor adds one that is missing.
bool Encoder::adds_start_to_chat(const std::string& text) const {
  const auto& named = tokenizer().definition().named_tokens;
  return sees_images_ && !(named.contains("bos_token") && text.starts_with(named.at("bos_token")));
}

EncodedRow Encoder::encode(Row row, bool running_text, bool held_out) const {
  EncodedRow encoded = begin(row);
  row = as_completion(std::move(row), spec_, pairs_.has_value(), /*needs_answer=*/true);
  const Kind kind = row.shape->kind;
  const std::string& first = row.shape->required.front();
  if (pairs_) {
    add_pair(row, held_out, encoded);
  } else if (is_chat(row)) {
    // As in TRL, a completion follows assistant_only_loss only if the job names that key.
    const bool is_completion = kind == Kind::kCompletion;
    const bool all_answers =
        spec_.assistant_only_loss() && (!is_completion || spec_.has_assistant_only_loss());
    const bool last_answers = is_completion && spec_.completion_only_loss();
    add_chat(to_conversation(std::move(row), form_, is_completion && !last_answers),
             all_answers || last_answers, encoded);
  } else if (kind == Kind::kTokenIds) {
    encoded.examples = {from_ids(row.fields)};
  } else if (kind == Kind::kCompletion) {
    std::string prompt = with_marks(text_of(row.fields[first], first), encoded);
    std::string completion = text_of(row.fields["completion"], "completion");
    encoded.has_empty_answer = stripped(completion).empty();
    if (!spec_.completion_only_loss()) completion.insert(0, std::exchange(prompt, ""));
    add_text(prompt, completion, encoded);
  } else if (const std::string text = text_of(row.fields[first], first); running_text) {
    encoded.examples = {tokenise({text, {{0, text.size()}}}, false)};
    encoded.is_fragment = true;
  } else {
    add_text("", with_marks(text, encoded), encoded);
  }
  return encoded;
}

EncodedRow Encoder::prompt(Row row) const {
  EncodedRow encoded = begin(row);
  row = as_completion(std::move(row), spec_, pairs_.has_value(), /*needs_answer=*/false);
  const std::string& field = row.shape->required.front();
  if (pairs_) {
    const std::vector<std::int32_t> source = source_of(row, encoded.source_is_cut);
    encoded.examples = {{source, std::vector(source.size(), kNoLabel)}};
  } else if (is_chat(row)) {
    const ChatFormat& format = chat_format_.get();
    const std::string text =
        format.prompt(with_marks(to_conversation(std::move(row), form_), encoded));
    encoded.examples = {tokenise({text, {}}, adds_start_to_chat(text))};
    encoded.end_token = tokenizer().id_of(format.end_of_turn());
  } else if (row.shape->kind == Kind::kTokenIds) {
    encoded.examples = {from_ids(row.fields)};
  } else {
    encoded.examples = {
        tokenise({with_marks(text_of(row.fields[field], field), encoded), {}}, true)};
  }
  return encoded;
}

std::optional<std::int32_t> Encoder::chosen_end_token() const {
  if (!spec_.has_eos_token()) return std::nullopt;
  return tokenizer().id_of(spec_.eos_token());
}

void Encoder::add_chat(Conversation conversation, bool answers_only, EncodedRow& encoded) const {
  conversation = with_marks(std::move(conversation), encoded);
  const ChatFormat& format = chat_format_.get();
  const auto mark = [&](const Conversation& chat) {
    return answers_only ? format.mark_answers(chat) : std::vector{format.mark_everything(chat)};
  };
  if (const auto traceable = with_traceable_tools(conversation)) mark(*traceable);
  const std::vector<MarkedText> texts = mark(conversation);
  for (const MarkedText& marked : texts)
    encoded.examples.push_back(tokenise(marked, adds_start_to_chat(marked.text)));
  note_losses(conversation, texts, encoded);
  encoded.end_token = tokenizer().id_of(format.end_of_turn());
  encoded.used_template = true;
}

void Encoder::add_text(const std::string& prompt, const std::string& completion,
                       EncodedRow& encoded) const {
  const std::string text = prompt + completion;
  Example& example =
      encoded.examples.emplace_back(tokenise({text, {{prompt.size(), text.size()}}}, true));
  if (!end_token_) return;

  const std::int32_t end = checked_id(tokenizer().id_of(*end_token_), "the tokenizer");
  encoded.end_token = end;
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
  for (const std::int64_t label : beside_ids(row.contains("labels") ? "labels" : "input_ids")) {
    example.labels.push_back(label == kNoLabel ? kNoLabel : checked_id(label, "labels"));
  }
  for (const auto& [field, applies] : {std::pair("completion_mask", spec_.completion_only_loss()),
                                       std::pair("assistant_masks", spec_.assistant_only_loss())}) {
    if (!applies || !row.contains(field)) continue;
    for (std::size_t at = 0; const std::int64_t learnt : beside_ids(field)) {
      if (learnt == 0) example.labels[at] = kNoLabel;
      ++at;
    }
  }
  if (row.contains("seq_lengths")) separate_sequences(integers(row, "seq_lengths"), example);
  if (!row.contains("attention_mask")) return example;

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
  std::span ends(marked.unwritten_ends);
  for (const Token& token : tokenizer().encode(marked.text, add_special_tokens)) {
    const bool learnt = std::ranges::any_of(marked.learnt, [&](const Span& span) {
      return token.source.end > span.begin && token.source.begin < span.end;
    });
    example.ids.push_back(checked_id(token.id, "the tokenizer"));
    example.labels.push_back(learnt ? token.id : kNoLabel);
    if (ends.empty() || token.source.begin < ends.front()) continue;
    example.labels.back() = checked_id(tokenizer().id_of(*end_token_), "the tokenizer");
    ends = ends.subspan(1);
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
