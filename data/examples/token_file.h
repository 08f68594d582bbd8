// The training, validation or test examples, as a preparation leaves them for every attempt.
//
// After the eight bytes "HONETOK1" come little-endian int32 values: for each example the place of
// its first row (see DataReport), its length n, n ids and n labels. An example's
// values come last among its ids, each as the bits of a float, with the label kGivenValue.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "common/base/hash.h"

namespace hone::data {

inline constexpr std::int32_t kNoLabel = -100;
// In a packed example, the label of a token that opens another sequence.
inline constexpr std::int32_t kNewSequence = -101;
// For a model with an encoder, the label of the decoder's start token. The source comes before it.
inline constexpr std::int32_t kTargetStart = -102;
// In a preference pair, the label of the first token of the rejected side.
inline constexpr std::int32_t kSecondSide = -103;
inline constexpr std::int32_t kGivenValue = -104;
// For a model with types of token, the label of the first token of the second type.
inline constexpr std::int32_t kSecondText = -105;

// Each token of an image has, in place of an id, one that gives the image's number.
constexpr bool is_image_id(std::int32_t id) { return id < 0; }
constexpr std::int32_t id_for_image(std::int32_t number) { return -1 - number; }
constexpr std::int32_t image_of(std::int32_t id) { return -1 - id; }

// Labels are not shifted: labels[i] is predicted from the ids before i, so labels[0] is never used.
struct TokenizedRow {
  std::vector<std::int32_t> ids;
  std::vector<std::int32_t> labels;
  // What else its loss needs, such as its class.
  std::vector<float> values;

  // Makes it a pair.
  void add_second_side(const TokenizedRow& side);
};

// A run of learnt tokens, and what it continues or what an encoder reads for it.
struct Turn {
  std::span<const std::int32_t> prompt;
  std::span<const std::int32_t> answer;

  // False for plain text, which has only its first token before it.
  bool is_asked() const { return prompt.size() > 1; }
};

// A view of one row's tokens, of the two sides of a preference pair, or of several rows that are
// packed end to end. It goes under this name from the sampler to the loss.
struct Example {
  // Of its first row, as DataReport counts them.
  std::int32_t place;
  std::span<const std::int32_t> ids;
  std::span<const std::int32_t> labels;
  // Its number within its step, which seeds its dropout. `unpack` sets it.
  std::size_t index = 0;
  std::span<const float> values;

  std::int64_t size() const { return std::ssize(ids); }
  // 0 for a model without an encoder.
  std::int64_t source_size() const;
  // What follows the source.
  Example target() const;
  // The tokens that the decoder reads. After a source, a target's last is only a label.
  std::int64_t decoder_size() const;
  // Of a single sequence.
  std::vector<Turn> turns() const;
  // What it asks, and the answer that it expects: a target, or else its last run of learnt tokens.
  // Without any, all of it asks.
  std::pair<std::span<const std::int32_t>, std::span<const std::int32_t>> question_and_answer()
      const;
};
using Examples = std::span<const Example>;

// Numbered from 0, and valid while the rows live.
std::vector<Example> examples_in(std::span<const TokenizedRow> rows);

// The ids as a tokenizer has them.
std::vector<std::int32_t> without_images(std::span<const std::int32_t> ids,
                                         std::int32_t image_token);

// The labels that give a loss.
std::int64_t count_learnt(std::span<const std::int32_t> labels);

// Takes packed examples apart, and numbers the results from 0. None of them may see another.
std::vector<Example> unpack(Examples examples);
// Takes pairs apart too. Both sides keep their pair's number.
std::vector<Example> sequences_of(Examples unpacked);

class TokenWriter {
 public:
  explicit TokenWriter(const fs::path& path);
  void add(std::int64_t place, const TokenizedRow& example);
  // Must be called after the last example. Returns the file's SHA-256.
  std::string finish();

 private:
  void flush();

  Sha256 hash_;
  File file_;
  std::string buffer_;
};

// Goes through a token file until `visit` returns false.
void for_each_example(const MappedFile& file, const std::function<bool(const Example&)>& visit);

// Maps the file; its views are valid while it lives.
class TokenFile {
 public:
  explicit TokenFile(const fs::path& path, std::size_t most_examples = SIZE_MAX);
  Examples examples() const { return examples_; }

 private:
  MappedFile file_;
  std::vector<Example> examples_;
};

}  // namespace hone::data
