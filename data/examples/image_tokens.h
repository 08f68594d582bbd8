// From the marks in a row's text to all the tokens of its images.
#pragma once

#include "arch/architecture.h"
#include "data/chat/chat_format.h"
#include "data/examples/token_file.h"
#include "data/images/loader.h"

namespace hone::data {

// A tokenised row first has one id for each run of an image's tokens, which `expand` writes out.
// Safe to share between threads.
class ImageTokens {
 public:
  // The tokenizer may be null, and must outlive it.
  ImageTokens(const arch::Architecture& model, const Tokenizer* tokenizer);

  // As a chat template writes an image.
  std::string mark() const { return spelt(vision_.mark); }
  // The part of that which the processor looks for.
  std::string placeholder() const { return spelt(vision_.placeholder); }
  // The text as the model's processor would tokenise it, but for the runs.
  MarkedText surrounded(MarkedText marked, std::span<const RowImage> images) const;
  std::vector<Token> encode(const std::string& text, bool add_special_tokens) const;
  // The id of a run. It need not have a row among the embeddings.
  std::int32_t id() const { return vision_.image_token.value_or(INT32_MAX); }

  // Gives each run its tokens, which have the image's number within the row. Rows of `given_ids`
  // may come as a processor wrote them, with all of those. Refuses examples that do not fit their
  // images, or whose `max_length` would cut one.
  void expand(std::span<TokenizedRow> examples, std::span<const RowImage> images, bool given_ids,
              std::int64_t max_length) const;

 private:
  std::string spelt(const std::string& pattern) const;
  std::string expansion_for(const arch::ImageLayout& layout) const;
  TokenizedRow expanded(const TokenizedRow& example, std::span<const RowImage> images,
                        bool has_all_tokens, std::int64_t max_length) const;

  arch::Vision vision_;
  bool towers_are_optional_;
  const Tokenizer* tokenizer_;
};

// Replaces the numbers within a row by those that `number_of` gives the images.
void renumber_images(std::span<TokenizedRow> examples, std::span<const RowImage> images,
                     const std::function<std::int32_t(const RowImage&)>& number_of);

}  // namespace hone::data
