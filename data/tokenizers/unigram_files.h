// The pipelines that transformers makes for T5 and mBART where a folder has no tokenizer.json.
#pragma once

#include <string>
#include <vector>

#include "common/base/files.h"
#include "common/base/json.h"

namespace hone::data {

inline constexpr const char* kT5Pieces = "spiece.model";
inline constexpr const char* kMbartPieces = "sentencepiece.bpe.model";

// Each has the vocabulary and the normaliser, in the format of tokenizer.json.
nlohmann::json t5_pipeline(const fs::path& folder, int sentinels);
nlohmann::json mbart_pipeline(const fs::path& folder, bool fifty);

// In the order of their ids.
std::vector<std::string> mbart_languages(bool fifty);

}  // namespace hone::data
