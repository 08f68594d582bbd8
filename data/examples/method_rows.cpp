// RowTokenizer's share for the rows of other methods than `sft`.
#include <algorithm>

#include "common/base/text.h"
#include "data/examples/row_tokenizer.h"

namespace hone::data {
namespace {

bool is_of_ids(const Row& row) { return row.shape->name == "token ids"; }

std::size_t common_start(const TokenizedRow& one, const TokenizedRow& other) {
  return std::ranges::mismatch(one.ids, other.ids).in1 - one.ids.begin();
}

}  // namespace

// As in TRL, the answer is all that follows the tokens which the prompt has by itself too.
std::size_t RowTokenizer::add_answer(Answer answer, EncodedRow& encoded) const {
  Json& fields = answer.row.fields;
  if (encoded.examples.empty()) {
    EncodedRow first = begin(answer.row);
    encoded.images = std::move(first.images);
    encoded.max_length = first.max_length;
    encoded.placeholder = first.placeholder;
    encoded.has_stray_mark = first.has_stray_mark;
  } else if (settings_.images) {
    take_images(answer.row);
  }
  const bool has_prompt = fields.contains("prompt");
  const bool needs_prompt = !gives_scores_;
  if (!has_prompt && needs_prompt)
    refuse("it has no prompt, and its answers begin with no common message");
  encoded.has_empty_prompt |= has_prompt && is_blank(fields["prompt"]) && !answer.is_written_out;

  if (answer.is_written_out || (fields["completion"].is_string() && !is_chat(answer.row))) {
    const std::string prompt = with_marks(fields["prompt"].get<std::string>(), encoded);
    const std::string completion = fields["completion"];
    encoded.has_empty_answer |= stripped(completion).empty();
    encoded.has_empty_prompt |= needs_prompt && stripped(prompt).empty();
    add_text(prompt, completion, encoded);
    TokenizedRow alone = tokenise({prompt, {}}, true, encoded);
    drop_second_start(prompt, alone);
    return common_start(alone, encoded.examples.back());
  }

  const Conversation chat = with_marks(to_conversation(answer.row, form_), encoded);
  const ChatFormat& format = format_for(chat, encoded);
  const std::string whole = format.mark_everything(chat).text;
  encoded.examples.push_back(tokenise({whole, {}}, adds_start_to_chat(whole, encoded), encoded));
  const Json& last = chat.messages.back();
  encoded.has_empty_answer |= visible_text(last).empty() && !last.contains("tool_calls");
  encoded.used_template = true;
  if (!needs_prompt) return 0;
  if (std::ranges::none_of(chat.learnt, std::identity()))
    refuse("its answer has no message of the assistant's");
  note_ends(format, chat, encoded);
  const std::size_t answer_size = fields["completion"].is_array() ? fields["completion"].size() : 1;
  const std::string prompt = format.prompt(chat.excerpt({{0, chat.messages.size() - answer_size}}));
  return common_start(tokenise({prompt, {}}, adds_start_to_chat(prompt, encoded), encoded),
                      encoded.examples.back());
}

EncodedRow RowTokenizer::encode_answers(const Row& row) const {
  EncodedRow encoded{row.shape, row.unused};
  const bool has_two = row.shape->kind == Shape::Kind::kPreference;
  std::vector<std::size_t> prompt_sizes;
  if (is_of_ids(row)) {
    for (const std::string& name : std::span(row.shape->required).first(has_two ? 2 : 1)) {
      std::vector<std::int32_t>& ids = encoded.examples.emplace_back().ids;
      if (row.fields.contains("prompt_ids")) ids = checked_ids(row.fields, "prompt_ids");
      prompt_sizes.push_back(ids.size());
      std::ranges::copy(checked_ids(row.fields, name), std::back_inserter(ids));
    }
  } else {
    for (Answer& answer : answers_of(row, form_)) {
      answer.row.file_sha256 = row.file_sha256;
      prompt_sizes.push_back(add_answer(std::move(answer), encoded));
    }
  }

  encoded.is_unlabelled = form_.reading() == Reading::kToScore;
  encoded.is_pair = has_two && spec::method_of(spec_) != spec::Method::kKto;
  if (encoded.is_pair) prompt_sizes.assign(2, std::ranges::min(prompt_sizes));
  for (std::size_t side = 0; TokenizedRow & example : encoded.examples) {
    if (example.ids.empty()) refuse("it has an answer without any token");
    example.labels = example.ids;
    std::fill_n(example.labels.begin(), gives_scores_ ? example.ids.size() : prompt_sizes[side++],
                kNoLabel);
  }
  if (encoded.is_unlabelled) return encoded;
  if (row.fields.contains("margin"))
    encoded.values = {{static_cast<float>(read_measurement(row.fields["margin"], "margin"))}};
  if (!encoded.is_pair) {
    encoded.values.push_back({has_two || is_good(row) ? 1.0F : 0.0F});
    if (has_two) encoded.values.push_back({0.0F});
  }
  return encoded;
}

EncodedRow RowTokenizer::label(const Row& row) const {
  const std::string& field = row.shape->required.back();
  return {.shape = row.shape,
          .unused_fields = row.unused,
          .label = read_label(row.fields[field], field, spec_)};
}

TypedTokens RowTokenizer::typed_tokens_of(const Row& row) const {
  if (!is_of_ids(row)) {
    std::vector<std::string> texts;
    for (const std::string& name :
         std::span(row.shape->required).first(row.shape->required.size() - 1)) {
      if (!row.fields.contains(name))
        refuse("it has no field {}, which text_column_names names", name);
      texts.push_back(text_of(row.fields[name], name));
    }
    const std::string& second = row.shape->optional.front();
    TypedTokens tokens = tokenizer().encode_pair(
        fmt::to_string(fmt::join(texts, spec_.text_column_delimiter())),
        row.fields.contains(second) ? std::optional(text_of(row.fields[second], second))
                                    : std::nullopt,
        settings_.max_length);
    for (const std::int32_t id : tokens.ids) checked_id(id, "the tokenizer");
    return tokens;
  }
  const std::vector<std::int32_t> ids = checked_ids(row.fields, "input_ids");
  const auto beside_ids = [&](const char* field, std::int64_t usual) {
    std::vector values =
        row.fields.contains(field) ? integers(row.fields, field) : std::vector(ids.size(), usual);
    if (values.size() != ids.size())
      refuse("{} has {} values, but input_ids has {}", field, values.size(), ids.size());
    return values;
  };
  const std::vector types = beside_ids("token_type_ids", 0);
  TypedTokens tokens;
  for (std::size_t at = 0; const std::int64_t attended : beside_ids("attention_mask", 1)) {
    if (attended != 0) {
      tokens.ids.push_back(ids[at]);
      tokens.types.push_back(static_cast<std::int32_t>(std::clamp<std::int64_t>(types[at], -1, 2)));
    }
    ++at;
  }
  return tokens;
}

EncodedRow RowTokenizer::encode_labelled(const Row& row) const {
  EncodedRow encoded =
      form_.reading() == Reading::kToScore
          ? EncodedRow{.shape = row.shape, .unused_fields = row.unused, .is_unlabelled = true}
          : label(row);
  TypedTokens tokens = typed_tokens_of(row);
  if (tokens.ids.empty()) refuse("its text is empty");
  encoded.has_empty_prompt = is_blank(row.fields[row.shape->required.front()]);
  encoded.is_cut = tokens.is_cut || std::ssize(tokens.ids) > settings_.max_length;
  TokenizedRow& example =
      encoded.examples.emplace_back(tokens.ids, std::vector(tokens.ids.size(), kNoLabel));
  example.ids.resize(std::min(std::ssize(example.ids), settings_.max_length));
  example.labels.resize(example.ids.size());
  if (!has_second_type_) return encoded;
  if (!std::ranges::is_sorted(tokens.types) || tokens.types.front() != 0 || tokens.types.back() > 1)
    refuse("its token_type_ids must be zeros and then ones");
  if (const auto second = std::ranges::find(tokens.types, 1) - tokens.types.begin();
      second < std::ssize(example.ids))
    example.labels[second] = kSecondText;
  return encoded;
}

}  // namespace hone::data
