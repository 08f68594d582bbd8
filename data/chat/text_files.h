// The tokenizer, template and generation files that go into every checkpoint and result.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <vector>

#include "common/base/json.h"
#include "hone/v1/job_spec.pb.h"

namespace hone::data {

inline constexpr const char* kGenerationFile = "generation_config.json";

// Merges a patch into a JSON file, which need not exist. A null removes its key.
void edit_json(const std::filesystem::path& file, const Json& patch);

// In place of any that the folder has.
void set_templates(const std::filesystem::path& folder,
                   const std::map<std::string, std::string>& templates);

void set_end_token(const std::filesystem::path& folder, const std::string& token);
// Makes that the tokenizer's end token, and leaves what its templates write as it is. Returns
// whether it had another.
bool end_at_turns(const std::filesystem::path& folder, const arch::TokenizerRules& rules,
                  std::int32_t end_of_turn);

// Copies them from `from` to `to` with the job's own template and end token, and takes generation
// settings from `model`. Generation is made to stop at `end_tokens`; returns whether it did not
// yet.
bool write_text_files(const std::filesystem::path& from, const std::filesystem::path& model,
                      const v1::JobSpec& spec, const std::vector<std::int32_t>& end_tokens,
                      const std::filesystem::path& to);

// Makes a folder's generation settings stop at those tokens too. Returns whether any is new.
bool add_stop_tokens(const std::filesystem::path& folder, std::span<const std::int32_t> tokens);
// The tokens at which a folder's generation settings end an answer.
std::vector<std::int32_t> read_stop_tokens(const std::filesystem::path& folder);

}  // namespace hone::data
