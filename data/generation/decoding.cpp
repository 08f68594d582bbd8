#include "data/generation/decoding.h"

#include <algorithm>

#include "data/chat/text_files.h"
#include "data/examples/pair_format.h"

namespace hone::data {
namespace {

using Ids = Decoding::Ids;

constexpr std::int64_t kUsualNewTokens = 256;
constexpr std::int64_t kMostBeams = 256;
constexpr std::int64_t kLongest = 1 << 24;

void refuse_unknown_searches(Fields& settings) {
  const Json neutral = {{"num_beam_groups", 1},
                        {"encoder_no_repeat_ngram_size", 0},
                        {"encoder_repetition_penalty", 1},
                        {"guidance_scale", 1},
                        {"penalty_alpha", 0},
                        {"sequence_bias", nullptr},
                        {"force_words_ids", nullptr},
                        {"exponential_decay_length_penalty", nullptr}};
  for (const auto& [key, value] : neutral.items()) {
    if (settings.get(key, value) != value) refuse("{}: {} is not supported", kGenerationFile, key);
  }
}

void check_tokens(const Ids& ids, const std::string& key, std::int64_t vocab_size) {
  for (const std::int32_t id : ids) {
    if (id < 0 || id >= vocab_size)
      refuse("{}: {} has {}, which is no token", kGenerationFile, key, id);
  }
}

// One, or a list.
Ids read_tokens(Fields& settings, const std::string& key, std::int64_t vocab_size) {
  const bool is_one = settings.get(key, Json()).is_number();
  Ids ids = is_one ? Ids{settings.require<std::int32_t>(key)} : settings.get(key, Ids());
  check_tokens(ids, key, vocab_size);
  return ids;
}

Ids read_end_tokens(const fs::path& folder, const arch::Architecture& model) {
  Ids tokens = read_stop_tokens(folder);
  std::erase_if(tokens, [&](std::int32_t id) { return id < 0 || id >= model.vocab_size(); });
  return tokens;
}

// The job's, or else the model's one or several.
std::vector<std::string> read_stop_strings(Fields& settings, const v1::Generation& asked) {
  if (!asked.stop().empty()) return {asked.stop().begin(), asked.stop().end()};
  if (const Json one = settings.get("stop_strings", Json()); one.is_string())
    return {one.get<std::string>()};
  return settings.get<std::vector<std::string>>("stop_strings", {});
}

void read_lengths(Fields& settings, const arch::Architecture& model, const v1::Job& job,
                  Decoding& decoding) {
  const v1::JobSpec& spec = job.spec();
  const std::int64_t start = model.seq2seq ? 1 : 0;
  std::int64_t most =
      model.seq2seq ? settings.get("max_length", kUsualNewTokens + 1) - 1 : kUsualNewTokens;
  if (model.seq2seq && job.kind() != v1::Job::GENERATE)
    most = PairLimits(model, spec).held_out_target - start;
  most = settings.get("max_new_tokens", most);
  if (spec.has_generation_max_length()) most = spec.generation_max_length() - start;
  if (job.generation().has_max_new_tokens()) most = job.generation().max_new_tokens();
  decoding.max_new_tokens = std::clamp<std::int64_t>(most, 1, kLongest);

  decoding.max_length = model.decoder().relative_bias ? kLongest : model.context;
  if (spec.has_max_length() && (!model.seq2seq || job.kind() == v1::Job::GENERATE))
    decoding.max_length = spec.max_length();
  decoding.min_new_tokens = settings.get<std::int64_t>("min_new_tokens", 0);
  if (decoding.min_new_tokens == 0)
    decoding.min_length = settings.get<std::int64_t>("min_length", 0);
}

}  // namespace

Decoding read_decoding(const fs::path& folder, const arch::Architecture& model,
                       const v1::Job& job) {
  Fields settings(read_json(folder / kGenerationFile), kGenerationFile);
  refuse_unknown_searches(settings);
  Decoding decoding{.sampling = job.generation(),
                    .seed = static_cast<std::uint64_t>(job.spec().seed())};
  decoding.sampling.clear_rows();
  if (job.spec().has_num_beams()) {
    decoding.num_beams = job.spec().num_beams();
  } else if (decoding.sampling.temperature() == 0) {
    decoding.num_beams = settings.get("num_beams", 1);
  }
  decoding.length_penalty = settings.get("length_penalty", 1.0);
  const Json early = settings.get("early_stopping", Json(false));
  using enum Decoding::EarlyStopping;
  decoding.early_stopping = early == "never" ? kNever : early == true ? kYes : kNo;
  decoding.renormalize_logits = settings.get("renormalize_logits", false);
  decoding.no_repeat_ngram_size = settings.get("no_repeat_ngram_size", 0);
  decoding.repetition_penalty = job.generation().has_repetition_penalty()
                                    ? job.generation().repetition_penalty()
                                    : settings.get("repetition_penalty", 1.0);
  if (decoding.num_beams < 1 || decoding.num_beams > kMostBeams || decoding.repetition_penalty <= 0)
    refuse("{}: num_beams must be from 1 to {}, and repetition_penalty above 0", kGenerationFile,
           kMostBeams);
  if (decoding.num_beams > 1 && job.generation().has_logprobs())
    refuse("a beam search gives no log probabilities: set num_beams to 1");
  read_lengths(settings, model, job, decoding);

  const auto tokens = [&](const std::string& key) {
    return read_tokens(settings, key, model.vocab_size());
  };
  decoding.end_tokens = read_end_tokens(folder, model);
  if (const std::vector stops = read_stop_strings(settings, job.generation()); !stops.empty())
    decoding.stop_strings =
        std::make_shared<StopStrings>(stops, AnyTokenizer(folder, model.tokenizer));
  decoding.forced_bos_token = tokens("forced_bos_token_id");
  decoding.forced_eos_tokens = tokens("forced_eos_token_id");
  decoding.suppress_tokens = tokens("suppress_tokens");
  decoding.begin_suppress_tokens = tokens("begin_suppress_tokens");
  for (const Ids& word : settings.get<std::vector<Ids>>("bad_words_ids", {})) {
    check_tokens(word, "bad_words_ids", model.vocab_size());
    const bool is_an_end =
        word.size() == 1 && std::ranges::count(decoding.end_tokens, word.front()) > 0;
    if (!word.empty() && !is_an_end) decoding.bad_words.push_back(word);
  }
  if (!model.seq2seq) return decoding;

  Ids start = tokens("decoder_start_token_id");
  if (start.empty() && model.seq2seq->decoder_start_token)
    start = {*model.seq2seq->decoder_start_token};
  if (start.empty()) start = tokens("bos_token_id");
  if (start.empty()) refuse("{} has no decoder_start_token_id", kGenerationFile);
  decoding.decoder_start_token = start.front();
  return decoding;
}

Decoding greedy_decoding(const fs::path& folder, const arch::Architecture& model) {
  Decoding decoding{.max_new_tokens = kUsualNewTokens,
                    .max_length = model.context,
                    .end_tokens = read_end_tokens(folder, model)};
  // It would stand for an image that is not there.
  if (model.vision && model.vision->image_token && !model.has_optional_towers)
    decoding.suppress_tokens = {*model.vision->image_token};
  return decoding;
}

Decoding rollout_decoding(const fs::path& folder, const arch::Architecture& model,
                          const v1::JobSpec& spec, std::int64_t max_length) {
  Decoding decoding = greedy_decoding(folder, model);
  decoding.max_new_tokens = spec.max_completion_length();
  decoding.max_length = max_length;
  decoding.repetition_penalty = spec.repetition_penalty();
  decoding.seed = static_cast<std::uint64_t>(spec.seed());
  decoding.sampling.set_temperature(spec.temperature());
  decoding.sampling.set_top_k(
      static_cast<std::int32_t>(std::min(spec.top_k(), model.vocab_size())));
  decoding.sampling.set_top_p(spec.top_p());
  decoding.sampling.set_min_p(spec.min_p());
  return decoding;
}

}  // namespace hone::data
