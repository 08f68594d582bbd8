#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "data/chat_format.h"
#include "data/token_file.h"
#include "data/tokenizer.h"
#include "hone/v1/job_spec.pb.h"
#include "shapes/model_config.h"

namespace hone::data {

// Turns rows into tokens for one model and one job. What is wrong with a row is thrown as an Error
// that does not say where the row is.
class Encoder {
 public:
  // `folder` may lack a tokenizer, which rows of token ids do not need. Templates see `now` as the
  // time. The spec must outlive the encoder.
  Encoder(const std::filesystem::path& folder, const shapes::ModelConfig& model,
          const v1::JobSpec& spec, std::int64_t now);

  // The examples of a training row, not yet cut to length: usually one.
  std::vector<Example> examples(const Json& row);
  // The tokens that a row asks the model to continue.
  std::vector<std::int32_t> prompt(const Json& row);

  // The tokens that ended the answers or texts seen so far.
  std::vector<std::int32_t> end_tokens() const;
  bool used_template() const { return chat_.has_value(); }

 private:
  const Tokenizer& tokenizer() const;
  const ChatFormat& chat();
  bool is_chat(const Json& prompt) const { return template_source_ || !prompt.is_string(); }
  std::vector<Example> from_chat(const Conversation& conversation, bool answers_only);
  Example from_text(const std::string& prompt, const std::string& completion);
  Example from_ids(const Json& row) const;
  Example tokenise(const MarkedText& marked, bool add_special_tokens) const;
  std::int32_t checked_id(std::int64_t id, const char* source) const;

  const v1::JobSpec& spec_;
  std::int64_t vocab_size_;
  std::int64_t now_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<std::string> end_token_;
  std::optional<std::string> template_source_;
  std::optional<ChatFormat> chat_;
  bool used_end_token_ = false;
};

}  // namespace hone::data
