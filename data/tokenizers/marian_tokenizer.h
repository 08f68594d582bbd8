#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/base/files.h"
#include "data/tokenizers/sentencepiece_model.h"

namespace hone::data {

// Marian's: a SentencePiece model for each side cuts text into pieces, and vocab.json numbers them.
// Safe to share between threads.
class MarianTokenizer {
 public:
  static bool is_in(const fs::path& folder) { return fs::exists(folder / "source.spm"); }
  explicit MarianTokenizer(const fs::path& folder);

  // Without the end token.
  std::vector<std::int32_t> encode(std::string_view text, bool is_target) const;
  std::string decode(std::span<const std::int32_t> ids, bool is_target,
                     bool keep_special_tokens) const;
  // Refuses a token that the targets do not have.
  std::int32_t id_of(const std::string& token) const;
  bool cleans_spaces() const { return cleans_spaces_; }

 private:
  struct Side {
    SentencePieceModel model;
    std::unordered_map<std::string, std::int32_t> ids;
    std::unordered_map<std::int32_t, std::string> pieces;

    Side(const fs::path& model_file, const fs::path& vocabulary_file);
    void add(const std::string& piece, std::vector<std::int32_t>& to) const;
    void add_text(std::string_view text, std::vector<std::int32_t>& to) const;
  };

  void add_whole(const std::string& token, std::optional<std::int32_t> id, bool is_special);

  // Tokens that are matched before the text is cut, and whether each is special.
  std::map<std::string, bool> whole_tokens_;
  Side source_;
  Side target_;
  bool cleans_spaces_;
};

}  // namespace hone::data
