// How answers are searched for: a model's generation config, under the job's own settings.
#pragma once

#include <optional>
#include <vector>

#include "arch/architecture.h"
#include "common/base/files.h"
#include "data/generation/stop_strings.h"
#include "hone/v1/job.pb.h"

namespace hone::data {

// The names and meanings are those of transformers' GenerationConfig.
struct Decoding {
  using Ids = std::vector<std::int32_t>;
  enum class EarlyStopping { kNo, kYes, kNever };

  std::int64_t num_beams = 1;
  double length_penalty = 1;
  EarlyStopping early_stopping = EarlyStopping::kNo;
  bool renormalize_logits = false;

  // An answer keeps within both.
  std::int64_t max_new_tokens = 0;
  std::int64_t max_length = 0;
  std::int64_t min_new_tokens = 0;
  std::int64_t min_length = 0;

  std::int32_t decoder_start_token = 0;
  Ids end_tokens;
  Ids forced_bos_token;
  Ids forced_eos_tokens;
  std::vector<Ids> bad_words;
  Ids suppress_tokens;
  Ids begin_suppress_tokens;
  std::int64_t no_repeat_ngram_size = 0;
  double repetition_penalty = 1;
  // Null if there are none.
  std::shared_ptr<const StopStrings> stop_strings;

  // Only the job can ask for sampling, by its temperature.
  v1::Generation sampling;
  std::uint64_t seed = 0;
};

// `folder` has the job's text files. Refuses, by name, a setting that Hone lacks.
Decoding read_decoding(const fs::path& folder, const arch::Architecture& model, const v1::Job& job);

// Takes the likeliest token, up to a decoder's end tokens, whatever else its generation config
// says.
Decoding greedy_decoding(const fs::path& folder, const arch::Architecture& model);

// For the answers that a job learns from. As in TRL, only the job's keys and the model's end tokens
// count.
Decoding rollout_decoding(const fs::path& folder, const arch::Architecture& model,
                          const v1::JobSpec& spec, std::int64_t max_length);

}  // namespace hone::data
