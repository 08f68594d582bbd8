#pragma once

#include <cstdint>
#include <filesystem>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "arch/architecture.h"
#include "data/chat/chat_format.h"
#include "data/examples/image_tokens.h"
#include "data/examples/pair_format.h"
#include "data/examples/token_file.h"
#include "data/rows/image_references.h"
#include "data/rows/labels.h"
#include "data/rows/preference_rows.h"
#include "data/tokenizers/tokenizer.h"
#include "hone/v1/job_spec.pb.h"

namespace hone::data {

inline constexpr const char* kIdleTemplateKeys =
    "chat_template_kwargs has no effect: no row goes through a chat template";

// What a job's rewards know of a row.
struct RewardRow {
  // As typed, but for `prompt`, which is a text or messages without a last answer.
  Json fields;
  // For a reward model: the row that has only to get its `completion`.
  Json asked;
};

struct EncodedRow {
  const Shape* shape;
  std::vector<std::string> unused_fields;
  // Not yet cut to length; usually one.
  std::vector<TokenizedRow> examples;
  // Its two examples are the chosen and the rejected side of one.
  bool is_pair = false;
  // The values of each example, or of that pair; empty if there are none.
  std::vector<std::vector<float>> values;
  // A classifier's. Its values are known only once all labels are.
  std::optional<Label> label;
  // The examples' ids have their numbers in this list, until `renumber_images`.
  std::vector<RowImage> images;
  // If it has any: the model's own text for their places, which it may have instead of kImageMark.
  std::string placeholder;
  // It has that mark, and no image.
  bool has_stray_mark = false;
  // Set if it has a limit of its own.
  std::optional<std::int64_t> max_length;
  // The token that Hone or the template ended it with.
  std::optional<std::int32_t> end_token;
  // Of a chat with tools, if its template ends a call with another.
  std::optional<std::int32_t> call_end_token;
  // A line of running text, and no row in its own right.
  bool is_fragment = false;
  bool used_template = false;
  // In an answer that is learnt.
  bool calls_tools = false;
  bool has_empty_answer = false;
  bool has_empty_prompt = false;
  bool has_unknown_characters = false;
  bool lost_reasoning = false;
  bool lost_tools = false;
  // Of a classifier's text or a pair for a model with an encoder, which come cut to length.
  bool is_cut = false;
  bool source_is_cut = false;
  // Its target as it was written.
  std::optional<std::string> reference;
  std::optional<RewardRow> for_rewards;
  // It is a prompt or is to be scored, so it has no labels and is never cut.
  bool is_unlabelled = false;
  // The same row with a held-out row's limits, where those differ and it may yet be held out.
  std::shared_ptr<EncodedRow> if_held_out;
};

// Images that a row gives no place go before what it asks.
std::string with_marks(std::string text, const EncodedRow& row);
Conversation with_marks(Conversation chat, const EncodedRow& row);

// Turns rows into tokens for one model and one job. What is wrong with a row is thrown as an Error
// that does not say where the row is. Safe to share between threads.
class RowTokenizer {
 public:
  struct Settings {
    // The time that templates see.
    std::int64_t now = 0;
    // Turns of a chat that begin beyond it need no example of their own.
    std::int64_t max_length = INT64_MAX;
    // For an adapter, the tokens at which its base ends an answer.
    std::vector<std::int32_t> stops_of_base;
    Reading reading = Reading::kExample;
    // For a model that sees images. It must outlive the encoder.
    const ImageLoader* images = nullptr;
    // In place of `max_length`, for a row that has any.
    std::optional<std::int64_t> max_length_with_images;
  };

  // `folder` may lack a tokenizer, which rows of token ids do not need. The spec must outlive the
  // encoder.
  RowTokenizer(const std::filesystem::path& folder, const arch::Architecture& model,
               const v1::JobSpec& spec, Settings settings);

  const RowForm& form() const { return form_; }
  bool has_template() const { return !templates_.empty(); }

  // A line of `running_text` gets no start token and no end token. A `held_out` row is not trained
  // on.
  EncodedRow encode(Row row, bool running_text = false, bool held_out = false) const;
  // Only a classifier's label, which takes no tokenising.
  EncodedRow label(const Row& row) const;
  // The job's `eos_token`, if it has one.
  std::optional<std::int32_t> chosen_end_token() const;
  // As its chat template would write an image.
  std::string image_mark() const { return image_tokens_->mark(); }
  // Refuses a model that has none.
  const Tokenizer& tokenizer() const;

 private:
  // With one id for each run of an image's tokens.
  EncodedRow encode_runs(Row row, bool running_text, bool held_out) const;
  // Its one example has the tokens that the row asks the model to continue.
  EncodedRow prompt(Row row) const;
  void add_pair(const Row& row, bool held_out, EncodedRow& encoded) const;
  std::vector<std::int32_t> source_of(const Row& row, bool& is_cut) const;
  // The row's shape, its unused fields and its images, which it then no longer has.
  EncodedRow begin(Row& row) const;
  bool adds_start_to_chat(const std::string& text, const EncodedRow& row) const;
  void drop_second_start(const std::string& text, TokenizedRow& example) const;
  void note_ends(const ChatFormat& format, const Conversation& conversation,
                 EncodedRow& encoded) const;
  ChatFormat make_chat_format(const char* name, bool has_images) const;
  const ChatFormat& format_for(const Conversation& conversation, const EncodedRow& row) const;
  void teach_base_stop(std::int32_t end_of_turn, TokenizedRow& example) const;
  bool is_chat(const Row& row) const;
  void add_chat(Conversation conversation, bool answers_only, EncodedRow& encoded) const;
  void add_text(const std::string& prompt, const std::string& completion,
                EncodedRow& encoded) const;
  TokenizedRow from_ids(const Json& row) const;
  // These are in method_rows.cpp.
  EncodedRow encode_answers(const Row& row) const;
  // Returns how many of its first tokens are the prompt's.
  std::size_t add_answer(Answer answer, EncodedRow& encoded) const;
  EncodedRow encode_labelled(const Row& row) const;
  TypedTokens typed_tokens_of(const Row& row) const;

  std::vector<std::int32_t> checked_ids(const Json& row, const std::string& field) const;
  TokenizedRow tokenise(MarkedText marked, bool add_special_tokens, const EncodedRow& row) const;
  std::int32_t checked_id(std::int64_t id, const char* source) const;

  const v1::JobSpec& spec_;
  Settings settings_;
  RowForm form_;
  std::int64_t vocab_size_;
  bool gives_scores_;
  bool has_second_type_;
  bool always_sees_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<ImageTokens> image_tokens_;
  // For a model with an encoder, in place of the tokenizer.
  std::optional<PairFormat> pairs_;
  std::optional<std::string> end_token_;
  std::map<std::string, std::string> templates_;
  bool job_has_tools_ = false;
  // By the template's name, and whether it is given images. Each is made for the first row that
  // needs it.
  std::map<std::pair<std::string, bool>, std::shared_future<ChatFormat>> formats_;
};

}  // namespace hone::data
