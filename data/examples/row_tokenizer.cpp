#include "data/examples/row_tokenizer.h"

#include <algorithm>
#include <ranges>

#include "common/base/text.h"
#include "data/chat/built_in_templates.h"
#include "data/rows/pair_rows.h"

namespace hone::data {
namespace {

using Kind = Shape::Kind;

void separate_sequences(const std::vector<std::int64_t>& lengths, TokenizedRow& example) {
  std::int64_t start = 0;
  for (const std::int64_t length : lengths) {
    if (length < 1 || length > std::ssize(example.ids) - start)
      refuse("seq_lengths must add up to the length of input_ids");
    if (start > 0) example.labels[start] = kNewSequence;
    start += length;
  }
}

// What the templates have lost of a conversation, going by its texts as they pass.
class Losses {
 public:
  explicit Losses(const Conversation& conversation) {
    for (std::size_t index = 0; index < conversation.messages.size(); ++index) {
      const std::string_view reasoning =
          conversation.learnt[index] ? reasoning_of(conversation.messages[index]) : "";
      if (!reasoning.empty()) reasonings_.push_back(reasoning);
    }
    for (const Json& tool : conversation.variables.value("tools", Json::array()))
      tools_.push_back(tool_name(tool));
  }

  void see(const MarkedText& marked) {
    std::erase_if(tools_, [&](const std::string& name) {
      return marked.text.find(name) != std::string::npos;
    });
    // Texts come in the order of their answers, but for the whole one, which comes last.
    const std::string_view learnt =
        std::string_view(marked.text).substr(marked.learnt.front().begin);
    std::size_t reached = 0;
    std::erase_if(reasonings_, [&](std::string_view reasoning) {
      const std::size_t at = learnt.find(reasoning, reached);
      if (at != std::string_view::npos) reached = at;
      return at != std::string_view::npos;
    });
  }

  bool has_reasoning() const { return !reasonings_.empty(); }
  bool has_tools() const { return !tools_.empty(); }

 private:
  std::vector<std::string_view> reasonings_;
  std::vector<std::string> tools_;
};

void note_messages(const Conversation& conversation, const ChatTemplate& chat_template,
                   EncodedRow& encoded) {
  static const std::set<std::string> kRead = {"role", "content", "tool_calls", "reasoning_content",
                                              "thinking"};
  std::set<std::string> others;
  for (std::size_t index = 0; index < conversation.messages.size(); ++index) {
    const Json& message = conversation.messages[index];
    const bool is_empty = !message.contains("tool_calls") &&
                          stripped(message["content"].get_ref<const std::string&>()).empty();
    encoded.has_empty_answer |= is_empty && conversation.learnt[index];
    encoded.calls_tools |= message.contains("tool_calls") && conversation.learnt[index];
    encoded.has_empty_prompt |= is_empty && message["role"] == "user";
    for (const auto& [name, value] : message.items()) {
      if (!kRead.contains(name) && !name.empty()) others.insert(name);
    }
  }
  for (const std::string& name : others) {
    if (!chat_template.mentions(name)) encoded.unused_fields.push_back("a message's " + name);
  }
}

// Those that begin beyond `max_length`.
bool keeps_late_turns(const v1::JobSpec& spec) {
  return spec.truncation_mode() == "keep_end" ||
         (spec.has_packing_strategy() && spec.packing_strategy() != "bfd");
}

bool is_for_any_model(const std::string& name) { return !name.starts_with("cambrian"); }

bool has_mark(const Json& text, const EncodedRow& row) {
  return has_image_mark(text) ||
         text.get_ref<const std::string&>().find(row.placeholder) != std::string::npos;
}

}  // namespace

std::string with_marks(std::string text, const EncodedRow& row) {
  if (row.images.empty() || has_mark(text, row)) return text;
  for (std::size_t count = 0; count < row.images.size(); ++count)
    text.insert(0, fmt::format("{}\n", kImageMark));
  return text;
}

Conversation with_marks(Conversation chat, const EncodedRow& row) {
  if (row.images.empty()) return chat;
  std::vector<Json>& messages = chat.messages;
  const auto asker =
      std::ranges::find_if(messages, [](const Json& one) { return one["role"] == "user"; });
  if (asker != messages.end() && std::ranges::none_of(messages, [&](const Json& one) {
        return has_mark(one["content"], row);
      }))
    (*asker)["content"] = with_marks((*asker)["content"].get<std::string>(), row);
  return chat;
}

RowTokenizer::RowTokenizer(const std::filesystem::path& folder, const arch::Architecture& model,
                           const v1::JobSpec& spec, Settings settings)
    : spec_(spec),
      settings_(std::move(settings)),
      form_(spec, settings_.reading, model.vision.has_value(), model.carries_towers),
      vocab_size_(model.vocab_size()),
      gives_scores_(model.gives_scores),
      has_second_type_(model.decoder().text_input().token_types.value_or(arch::Embedding()).rows >
                       1),
      always_sees_(model.vision && !model.has_optional_towers) {
  for (const char* name : {kDefaultTemplate, kToolTemplate}) {
    for (const bool has_images : {false, true})
      formats_[{name, has_images}] = std::async(
          std::launch::deferred, &RowTokenizer::make_chat_format, this, name, has_images);
  }
  if (model.seq2seq) {
    pairs_.emplace(folder, model, spec);
    return;
  }
  if (has_tokenizer(folder)) {
    const auto& definition =
        tokenizer_.emplace(read_tokenizer(folder, model.tokenizer)).definition();
    const auto end = definition.named_tokens.find("eos_token");
    if (end != definition.named_tokens.end()) end_token_ = end->second;
    templates_ = definition.chat_templates;
  }
  if (model.vision) image_tokens_.emplace(model, tokenizer_ ? &*tokenizer_ : nullptr);
  if (spec.has_chat_template()) templates_ = chosen_templates(spec.chat_template());
  job_has_tools_ = spec.has_chat_template_kwargs() &&
                   parse_object(spec.chat_template_kwargs(), "").contains("tools");
  if (spec.has_eos_token()) {
    checked_id(tokenizer().id_of(spec.eos_token()), "eos_token");
    end_token_ = spec.eos_token();
  }
}

const Tokenizer& RowTokenizer::tokenizer() const {
  if (!tokenizer_) {
    fail(
        Code::kFailedPrecondition,
        "the model has no tokenizer.json, so it takes only rows of input_ids; saving its tokenizer "
        "with transformers writes that file");
  }
  return *tokenizer_;
}

// As transformers chooses.
const ChatFormat& RowTokenizer::format_for(const Conversation& conversation,
                                           const EncodedRow& row) const {
  const bool has_tools = conversation.variables.contains("tools") || job_has_tools_;
  const char* name =
      has_tools && templates_.contains(kToolTemplate) ? kToolTemplate : kDefaultTemplate;
  return formats_.at({name, !row.images.empty()}).get();
}

ChatFormat RowTokenizer::make_chat_format(const char* name, bool has_images) const {
  Json variables = tokenizer().definition().named_tokens;
  if (!templates_.contains(name)) {
    fail(Code::kFailedPrecondition,
         "the rows are chats, and there is no chat template; set chat_template to {} or a file",
         fmt::join(std::views::keys(built_in_templates()) | std::views::filter(is_for_any_model),
                   ", "));
  }
  if (end_token_) variables["eos_token"] = *end_token_;
  if (spec_.has_chat_template_kwargs()) {
    Json own = parse_object(spec_.chat_template_kwargs(), "chat_template_kwargs");
    for (const auto& [role, token] : variables.items()) own.emplace(role, Json(token));
    variables = std::move(own);
  }
  try {
    return {ChatTemplate(templates_.at(name), variables, settings_.now, has_images), tokenizer(),
            end_token_};
  } catch (const Error& error) {
    fail(Code::kFailedPrecondition, "{}", error.what());
  }
}

bool RowTokenizer::is_chat(const Row& row) const {
  const Kind kind = row.shape->kind;
  if (kind != Kind::kCompletion) return kind != Kind::kTokenIds && kind != Kind::kText;
  const Json& prompt = row.fields["prompt"];
  if (prompt.is_array() || row.fields.contains("system") || row.fields.contains("system_prompt"))
    return true;
  // TRL joins such a prompt and its completion as they stand.
  return templates_.contains(kDefaultTemplate) &&
         !(prompt.is_string() && formats_.at({kDefaultTemplate, false})
                                     .get()
                                     .has_written(prompt.get_ref<const std::string&>()));
}

std::vector<std::int32_t> RowTokenizer::source_of(const Row& row, bool& is_cut) const {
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

void RowTokenizer::add_pair(const Row& row, bool held_out, EncodedRow& encoded) const {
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
  const std::vector<std::int32_t> target = pairs_->target(text, held_out, encoded.is_cut);
  encoded.examples = {pairs_->join(source, target)};
  encoded.reference = text;
  encoded.has_unknown_characters = pairs_->has_unknown(source, AnyTokenizer::Side::kSource) ||
                                   pairs_->has_unknown(target, AnyTokenizer::Side::kTarget);
}

EncodedRow RowTokenizer::begin(Row& row) const {
  EncodedRow encoded{row.shape, std::move(row.unused)};
  if (settings_.images) encoded.images = settings_.images->load(take_images(row), row.file_sha256);
  encoded.has_stray_mark = settings_.images && encoded.images.empty() && has_image_mark(row.fields);
  if (encoded.images.empty()) return encoded;
  encoded.max_length = settings_.max_length_with_images;
  if (tokenizer_) encoded.placeholder = image_tokens_->placeholder();
  return encoded;
}

// A template writes its own start token. Only a processor adds one that is missing.
bool RowTokenizer::adds_start_to_chat(const std::string& text, const EncodedRow& row) const {
  const auto& named = tokenizer().definition().named_tokens;
  return (always_sees_ || !row.images.empty()) &&
         !(named.contains("bos_token") && text.starts_with(named.at("bos_token")));
}

// The text may already open with the start token that the tokenizer has just added.
void RowTokenizer::drop_second_start(const std::string& text, TokenizedRow& example) const {
  const auto& named = tokenizer().definition().named_tokens;
  if (named.contains("bos_token") && text.starts_with(named.at("bos_token")) &&
      example.ids.size() > 2 && example.ids[0] == example.ids[1]) {
    example.ids.erase(example.ids.begin());
    example.labels.erase(example.labels.begin());
  }
}

void RowTokenizer::note_ends(const ChatFormat& format, const Conversation& conversation,
                             EncodedRow& encoded) const {
  encoded.end_token = tokenizer().id_of(format.end_of_turn());
  const bool has_tools = job_has_tools_ || conversation.variables.contains("tools") ||
                         std::ranges::any_of(conversation.messages, [](const Json& message) {
                           return message.contains("tool_calls");
                         });
  if (has_tools && !format.end_of_call().empty())
    encoded.call_end_token = tokenizer().id_of(format.end_of_call());
}

EncodedRow RowTokenizer::encode(Row row, bool running_text, bool held_out) const {
  const bool given_ids = row.shape->required.front().ends_with("_ids");
  EncodedRow encoded = encode_runs(std::move(row), running_text, held_out);
  if (image_tokens_)
    image_tokens_->expand(encoded.examples, encoded.images, given_ids,
                          encoded.max_length.value_or(settings_.max_length));
  return encoded;
}

EncodedRow RowTokenizer::encode_runs(Row row, bool running_text, bool held_out) const {
  if (form_.reading() == Reading::kPrompt) return prompt(std::move(row));
  if (row.shape->kind == Kind::kLabelled) return encode_labelled(row);
  if (row.shape->kind == Kind::kPreference || row.shape->kind == Kind::kVerdict)
    return encode_answers(row);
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
    std::string prompt = with_marks(request_of(row.fields, first), encoded);
    encoded.has_empty_prompt = stripped(prompt).empty();
    std::string completion = text_of(row.fields["completion"], "completion");
    encoded.has_empty_answer = stripped(completion).empty();
    if (!spec_.completion_only_loss()) completion.insert(0, std::exchange(prompt, ""));
    add_text(prompt, completion, encoded);
  } else if (const std::string text = text_of(row.fields[first], first); running_text) {
    encoded.examples = {tokenise({text, {{0, text.size()}}}, false, encoded)};
    encoded.is_fragment = true;
  } else {
    add_text("", with_marks(text, encoded), encoded);
  }
  return encoded;
}

EncodedRow RowTokenizer::prompt(Row row) const {
  Json whole = std::move(row.whole);
  EncodedRow encoded = begin(row);
  encoded.is_unlabelled = true;
  row = as_completion(std::move(row), spec_, pairs_.has_value(), /*needs_answer=*/false);
  const std::string& field = row.shape->required.front();
  Json own_prompt = unquoted(row.fields[field]);
  const bool is_text = row.shape->kind == Kind::kText ||
                       (row.shape->kind == Kind::kCompletion && !own_prompt.is_array());
  if (is_text) own_prompt = row.fields[field];
  Json asked = {{"prompt", own_prompt}};
  if (pairs_) {
    const std::vector<std::int32_t> source = source_of(row, encoded.source_is_cut);
    encoded.examples = {{source, std::vector(source.size(), kNoLabel)}};
  } else if (is_chat(row)) {
    const Conversation conversation = with_marks(to_conversation(std::move(row), form_), encoded);
    const ChatFormat& format = format_for(conversation, encoded);
    const std::string text = format.prompt(conversation);
    encoded.examples = {tokenise({text, {}}, adds_start_to_chat(text, encoded), encoded)};
    note_ends(format, conversation, encoded);
    encoded.used_template = true;
    Json& messages = asked["prompt"] = conversation.messages;
    if (messages.size() > 1 && messages.back()["role"] == "assistant")
      messages.erase(messages.size() - 1);
    if (!is_text) own_prompt = messages;
    if (conversation.variables.contains("tools")) asked["tools"] = conversation.variables["tools"];
  } else if (row.shape->kind == Kind::kTokenIds) {
    if (spec_.has_reward_model_name_or_path())
      refuse("a reward model reads the prompt's text, and the row has only its ids");
    encoded.examples = {from_ids(row.fields)};
  } else {
    const std::string text = with_marks(request_of(row.fields, field), encoded);
    drop_second_start(text, encoded.examples.emplace_back(tokenise({text, {}}, true, encoded)));
  }
  TokenizedRow& tokens = encoded.examples.front();
  if (tokens.ids.empty()) refuse("it is empty");
  tokens.labels.assign(tokens.ids.size(), kNoLabel);
  if (whole.is_null()) return encoded;
  whole["prompt"] = own_prompt;
  encoded.for_rewards = {whole, spec_.has_reward_model_name_or_path() ? asked : Json()};
  return encoded;
}

std::optional<std::int32_t> RowTokenizer::chosen_end_token() const {
  if (!spec_.has_eos_token()) return std::nullopt;
  return tokenizer().id_of(spec_.eos_token());
}

void RowTokenizer::add_chat(Conversation conversation, bool answers_only,
                            EncodedRow& encoded) const {
  conversation = with_marks(std::move(conversation), encoded);
  const ChatFormat& format = format_for(conversation, encoded);
  note_ends(format, conversation, encoded);
  const auto mark = [&](const Conversation& chat,
                        const std::function<bool(const MarkedText&)>& use) {
    answers_only ? format.mark_answers(chat, use)
                 : static_cast<void>(use(format.mark_everything(chat)));
  };
  if (const auto traceable = with_traceable_tools(conversation)) {
    // No token is longer than that on average.
    constexpr std::size_t kBytesAToken = 16;
    mark(*traceable, [&](const MarkedText& marked) {
      return std::cmp_less(marked.learnt.front().begin / kBytesAToken, settings_.max_length);
    });
  }
  Losses losses(conversation);
  bool is_whole = true;
  mark(conversation, [&](const MarkedText& marked) {
    TokenizedRow& example = encoded.examples.emplace_back(
        tokenise(marked, adds_start_to_chat(marked.text, encoded), encoded));
    teach_base_stop(*encoded.end_token, example);
    losses.see(marked);
    const auto first =
        std::ranges::find_if(example.labels, [](std::int32_t label) { return label >= 0; });
    is_whole &=
        first - example.labels.begin() < encoded.max_length.value_or(settings_.max_length) ||
        keeps_late_turns(spec_);
    return is_whole;
  });
  encoded.lost_reasoning = is_whole && losses.has_reasoning();
  encoded.lost_tools = losses.has_tools();
  note_messages(conversation, format.chat_template(), encoded);
  encoded.used_template = true;
}

// PEFT takes the stop tokens from an adapter's base, so there it would run on past an end of turn
// that the base does not know. The base's own is learnt next, in place of the token that follows.
void RowTokenizer::teach_base_stop(std::int32_t end_of_turn, TokenizedRow& example) const {
  const std::vector<std::int32_t>& stops = settings_.stops_of_base;
  if (stops.empty() || std::ranges::count(stops, end_of_turn) > 0) return;
  const std::int32_t stop = checked_id(stops.front(), "the generation config");
  for (std::size_t at = 0; at < example.ids.size(); ++at) {
    if (example.labels[at] != end_of_turn) continue;
    if (at + 1 == example.ids.size()) {
      example.ids.push_back(stop);
      example.labels.push_back(kNoLabel);
    }
    if (example.labels[at + 1] == kNoLabel) example.labels[at + 1] = stop;
  }
}

void RowTokenizer::add_text(const std::string& prompt, const std::string& completion,
                            EncodedRow& encoded) const {
  const std::string text = prompt + completion;
  TokenizedRow& example = encoded.examples.emplace_back(
      tokenise({text, {{prompt.size(), text.size()}}}, true, encoded));
  if (!end_token_) return;

  const std::int32_t end = checked_id(tokenizer().id_of(*end_token_), "the tokenizer");
  encoded.end_token = end;
  if (example.ids.empty() || example.ids.back() != end) {
    example.ids.push_back(end);
    example.labels.push_back(end);
  }
  example.labels.back() = end;
  drop_second_start(text, example);
}

TokenizedRow RowTokenizer::from_ids(const Json& row) const {
  TokenizedRow example{checked_ids(row, "input_ids")};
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

  TokenizedRow unpadded;
  for (std::size_t at = 0; const std::int64_t attended : beside_ids("attention_mask")) {
    if (attended != 0) {
      unpadded.ids.push_back(example.ids[at]);
      unpadded.labels.push_back(example.labels[at]);
    }
    ++at;
  }
  return unpadded;
}

TokenizedRow RowTokenizer::tokenise(MarkedText marked, bool add_special_tokens,
                                    const EncodedRow& row) const {
  const Tokenizer& words = tokenizer();
  if (image_tokens_) marked = image_tokens_->surrounded(std::move(marked), row.images);
  TokenizedRow example;
  std::span ends(marked.unwritten_ends);
  std::span spans(marked.learnt);
  for (const Token& token : image_tokens_ ? image_tokens_->encode(marked.text, add_special_tokens)
                                          : words.encode(marked.text, add_special_tokens)) {
    while (!spans.empty() && token.source.begin >= spans.front().end) spans = spans.subspan(1);
    const bool learnt = !spans.empty() && token.source.end > spans.front().begin;
    if (token.id >= vocab_size_ && !(image_tokens_ && token.id == image_tokens_->id())) {
      fail(Code::kFailedPrecondition,
           "the tokenizer has the token {} ('{}'), but the model's embeddings have {} rows; name "
           "it in added_tokens, or resize them with resize_token_embeddings",
           token.id, tokenizer().decode({&token.id, 1}, true), vocab_size_);
    }
    example.ids.push_back(token.id);
    example.labels.push_back(learnt ? token.id : kNoLabel);
    if (ends.empty() || token.source.begin < ends.front()) continue;
    example.labels.back() = checked_id(tokenizer().id_of(*end_token_), "the tokenizer");
    ends = ends.subspan(1);
  }
  return example;
}

std::vector<std::int32_t> RowTokenizer::checked_ids(const Json& row,
                                                    const std::string& field) const {
  std::vector<std::int32_t> ids;
  for (const std::int64_t id : integers(row, field)) ids.push_back(checked_id(id, field.c_str()));
  return ids;
}

std::int32_t RowTokenizer::checked_id(std::int64_t id, const char* source) const {
  if (id < 0 || id >= vocab_size_) {
    refuse("{} gives the token {}, but the model's embeddings have {} rows", source, id,
           vocab_size_);
  }
  return static_cast<std::int32_t>(id);
}

}  // namespace hone::data
