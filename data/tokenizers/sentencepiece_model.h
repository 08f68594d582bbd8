#pragma once

#include <memory>
#include <string>
#include <vector>

namespace hone::data {

// A model of the SentencePiece library. Safe to share between threads.
class SentencePieceModel {
 public:
  // `name` is the file's, for the refusal.
  SentencePieceModel(std::string_view content, const std::string& name);
  std::vector<std::string> split(std::string_view text) const;

 private:
  std::shared_ptr<void> model_;
};

}  // namespace hone::data
