#include "data/examples/image_tokens.h"

#include <absl/strings/str_replace.h>

#include "common/base/text.h"

namespace hone::data {
namespace {

// Replaces `size` bytes, and moves what lies behind them.
void splice(MarkedText& marked, std::size_t place, std::size_t size, const std::string& text) {
  marked.text.replace(place, size, text);
  const auto move = [&](std::size_t& offset) {
    if (offset > place) offset = std::max(offset, place + size) - size + text.size();
  };
  for (Span& span : marked.learnt) {
    move(span.begin);
    move(span.end);
  }
  std::ranges::for_each(marked.unwritten_ends, move);
}

}  // namespace

ImageTokens::ImageTokens(const arch::Architecture& model, const Tokenizer* tokenizer)
    : vision_(*model.vision),
      towers_are_optional_(model.has_optional_towers),
      tokenizer_(tokenizer) {
  if (tokenizer_ && !towers_are_optional_) mark();
}

std::string ImageTokens::spelt(const std::string& pattern) const {
  std::string text = pattern;
  for (const auto& [name, token] : {std::pair("{image}", id()),
                                    {"{start}", vision_.start_token},
                                    {"{end}", vision_.end_token}}) {
    if (text.find(name) == std::string::npos) continue;
    const std::string own =
        vision_.image_token ? tokenizer_->decode({&token, 1}, true) : std::string(kImageMark);
    if (vision_.image_token && !tokenizer_->definition().added_tokens.contains(own))
      fail(Code::kFailedPrecondition,
           "the tokenizer has no special token {}, which config.json has for images, as in "
           "image_token_index",
           token);
    absl::StrReplaceAll({{name, own}}, &text);
  }
  return text;
}

std::string ImageTokens::expansion_for(const arch::ImageLayout& layout) const {
  if (vision_.tiling != arch::Vision::Tiling::kSplit) return spelt(vision_.expansion);
  constexpr const char* kAround = "<fake_token_around_image>";
  const std::string run = spelt("{image}");
  std::string text;
  for (std::int64_t row = 1; row <= layout.tiling.height; ++row) {
    for (std::int64_t column = 1; column <= layout.tiling.width; ++column)
      text += fmt::format("{}<row_{}_col_{}>{}", kAround, row, column, run);
    text += row < layout.tiling.height ? "\n" : "\n\n";
  }
  return fmt::format("{0}{1}<global-img>{2}{1}", text, kAround, run);
}

// Placeholders beyond the images get one run each, so that `expand` counts them.
MarkedText ImageTokens::surrounded(MarkedText marked, std::span<const RowImage> images) const {
  if (images.empty()) return marked;
  const std::string own_mark = mark();
  const std::string placeholder = this->placeholder();
  for (std::size_t at = 0; (at = marked.text.find(kImageMark, at)) != std::string::npos;
       at += own_mark.size())
    splice(marked, at, kImageMark.size(), own_mark);
  for (std::size_t at = 0; (at = marked.text.find(kEscapedImageMark, at)) != std::string::npos;)
    splice(marked, at, kEscapedImageMark.size(), std::string(kImageMark));
  std::size_t number = 0;
  for (std::size_t at = 0; (at = marked.text.find(placeholder, at)) != std::string::npos;
       ++number) {
    const std::string text =
        expansion_for(number < images.size() ? images[number].layout : arch::ImageLayout());
    splice(marked, at, placeholder.size(), text);
    at += text.size();
  }
  return marked;
}

std::vector<Token> ImageTokens::encode(const std::string& text, bool add_special_tokens) const {
  if (vision_.image_token) return tokenizer_->encode(text, add_special_tokens);
  std::vector<Token> tokens;
  for (std::size_t begin = 0;; begin += kImageMark.size()) {
    const std::size_t end = std::min(text.find(kImageMark, begin), text.size());
    for (Token token : tokenizer_->encode(std::string_view(text).substr(begin, end - begin),
                                          add_special_tokens && begin == 0)) {
      token.source = {token.source.begin + begin, token.source.end + begin};
      tokens.push_back(token);
    }
    if (end == text.size()) return tokens;
    tokens.push_back({id(), {end, end + kImageMark.size()}});
    begin = end;
  }
}

TokenizedRow ImageTokens::expanded(const TokenizedRow& example, std::span<const RowImage> images,
                                   bool has_all_tokens, std::int64_t max_length) const {
  TokenizedRow result;
  std::int32_t number = 0;
  std::int64_t runs = 0;
  std::int64_t first = 0;
  for (std::size_t at = 0; at < example.ids.size();) {
    if (example.ids[at] != id()) {
      result.ids.push_back(example.ids[at]);
      result.labels.push_back(example.labels[at++]);
      continue;
    }
    const arch::ImageLayout& layout = images[number].layout;
    const std::int64_t start = std::ssize(result.ids);
    const std::int64_t tokens = layout.tokens / layout.runs;
    const auto run = std::span(example.ids).subspan(at) | std::views::take(tokens);
    if (has_all_tokens && std::ranges::count(run, id()) != tokens)
      refuse("the {} tokens of its image {} do not follow each other", tokens, number + 1);
    result.ids.resize(start + tokens, id_for_image(number));
    result.labels.resize(start + tokens, kNoLabel);
    if (example.labels[at] == kNewSequence && runs > 0)
      refuse("its seq_lengths cut its image {}", number + 1);
    if (example.labels[at] == kNewSequence) result.labels[start] = kNewSequence;
    at += has_all_tokens ? tokens : 1;
    if (runs == 0) first = start;
    if (++runs < layout.runs) continue;
    if (first < max_length && start + tokens > max_length) {
      refuse("max_length {} falls within the {} tokens of its image {}; raise it to {} or more",
             max_length, start + tokens - first, number + 1, start + tokens + 1);
    }
    runs = 0;
    ++number;
  }
  if (runs > 0) refuse("it ends within its image {}", number + 1);
  return result;
}

void ImageTokens::expand(std::span<TokenizedRow> examples, std::span<const RowImage> images,
                         bool given_ids, std::int64_t max_length) const {
  if (images.empty() && given_ids && towers_are_optional_) return;
  std::int64_t runs = 0;
  std::int64_t tokens = 0;
  for (const RowImage& image : images) {
    runs += image.layout.runs;
    tokens += image.layout.tokens;
  }
  // Where a row became several examples, the earlier ones have only its first images.
  std::int64_t marks = 0;
  for (const TokenizedRow& example : examples)
    marks = std::max(marks, std::ranges::count(example.ids, id()));
  if (marks != runs && (marks != tokens || !given_ids)) {
    std::int64_t placeholders = marks;
    for (std::int64_t left = marks; const RowImage& image : images) {
      left -= image.layout.runs;
      if (left >= 0 && !given_ids) placeholders -= image.layout.runs - 1;
    }
    refuse("it has {} and {}", counted(placeholders, fmt::format("{} placeholder", kImageMark)),
           counted(std::ssize(images), "image"));
  }
  if (marks == 0) return;
  for (TokenizedRow& example : examples)
    example = expanded(example, images, marks > runs, max_length);
}

void renumber_images(std::span<TokenizedRow> examples, std::span<const RowImage> images,
                     const std::function<std::int32_t(const RowImage&)>& number_of) {
  if (images.empty()) return;
  std::vector<std::int32_t> numbers(images.size());
  std::ranges::transform(images, numbers.begin(), number_of);
  for (TokenizedRow& example : examples) {
    for (std::int32_t& id : example.ids) {
      if (is_image_id(id)) id = id_for_image(numbers[image_of(id)]);
    }
  }
}

}  // namespace hone::data
