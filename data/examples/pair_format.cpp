#include "data/examples/pair_format.h"

#include <algorithm>

#include "common/base/text.h"
#include "common/spec/data_parts.h"
#include "data/chat/text_files.h"
#include "data/tokenizers/unigram_files.h"

namespace hone::data {
namespace {

using Side = AnyTokenizer::Side;

PairFormat::Ids checked(const std::vector<std::int64_t>& ids, std::int64_t limit,
                        std::int64_t vocab_size, bool are_labels, bool& is_cut) {
  is_cut |= std::ssize(ids) > limit;
  PairFormat::Ids kept;
  for (const std::int64_t id : std::span(ids).first(std::min(std::ssize(ids), limit))) {
    if ((id < 0 || id >= vocab_size) && !(are_labels && id == kNoLabel)) {
      refuse("its {} has the token {}, but the model's embeddings have {} rows",
             are_labels ? "target" : "source", id, vocab_size);
    }
    kept.push_back(static_cast<std::int32_t>(id));
  }
  if (kept.empty()) refuse("its {} is empty", are_labels ? "target" : "source");
  return kept;
}

}  // namespace

PairLimits::PairLimits(const arch::Architecture& model, const v1::JobSpec& spec) {
  const auto limit = [&](const char* key, std::int64_t given, std::int64_t usual) {
    if (given == 0) given = spec.max_length();
    if (!model.limits_positions()) return given > 0 ? given : usual;
    if (given > model.context)
      refuse("{} is {}, but the model has only {} positions", key, given, model.context);
    return given > 0 ? given : std::min(usual, model.context);
  };
  source = limit("max_source_length", spec.max_source_length(), 1024);
  target = limit("max_target_length", spec.max_target_length(), 128);
  held_out_target = spec.has_val_max_target_length()
                        ? limit("val_max_target_length", spec.val_max_target_length(), 0)
                        : target;
}

PairFormat::PairFormat(const fs::path& folder, const arch::Architecture& model,
                       const v1::JobSpec& spec)
    : model_(model),
      limits_(model, spec),
      tokenizer_(folder, model.tokenizer),
      forced_token_(spec.forced_bos_token()) {
  if (!tokenizer_.has_words()) {
    if (!forced_token_.empty())
      refuse("forced_bos_token needs a tokenizer, and the model has none");
    return;
  }
  for (const Side side : {Side::kSource, Side::kTarget}) {
    // No vocabulary has this letter, which is for private use.
    const Ids ids = tokenizer_.ids_of("\U0010fffd", side);
    const bool is_unknown =
        !ids.empty() &&
        tokenizer_.text_of({&ids.back(), 1}, side, true).find("<unk>") != std::string::npos;
    unknown_[side] = is_unknown ? ids.back() : -1;
  }
  Fields settings(read_optional_json(folder / "tokenizer_config.json"), "tokenizer_config.json");
  const std::string name = tokenizer_class(folder, model.tokenizer);
  const auto is_named = [&](const char* family) { return name.starts_with(family); };
  if (!name.empty() && !MarianTokenizer::is_in(folder) &&
      std::ranges::none_of(std::array{"BartTok", "MBart", "RobertaTok", "T5Tok"}, is_named)) {
    source_frame_ = target_frame_ = stored_frame();
    return;
  }
  has_languages_ = is_named("MBart");
  has_start_token_ = is_named("BartTok") || is_named("RobertaTok");
  is_mbart50_ = name.starts_with("MBart50");
  source_language_ =
      spec.has_source_lang() ? spec.source_lang() : settings.get<std::string>("src_lang", "en_XX");
  target_language_ =
      spec.has_target_lang() ? spec.target_lang() : settings.get<std::string>("tgt_lang", "");
  source_frame_ = frame_for(source_language_, "source_lang");
  // A generation can do with the language of the model's generation config.
  const bool has_targets = !spec::data_parts(spec).empty();
  if (has_targets || !target_language_.empty())
    target_frame_ = frame_for(target_language_, "target_lang");
}

PairFormat::Frame PairFormat::stored_frame() const {
  const Ids word = tokenizer_.ids_of("a", Side::kSource);
  const Ids whole = tokenizer_.ids_of("a", Side::kSource, true);
  const auto place = std::ranges::search(whole, word);
  return {{whole.begin(), place.begin()}, {place.end(), whole.end()}};
}

PairFormat::Frame PairFormat::frame_for(const std::string& language, const char* key) const {
  const std::int32_t end = tokenizer_.id_of("</s>");
  if (!has_languages_) return {has_start_token_ ? Ids{tokenizer_.id_of("<s>")} : Ids(), {end}};
  const std::vector<std::string> codes = mbart_languages(is_mbart50_);
  if (std::ranges::count(codes, language) == 0) {
    const auto near = std::ranges::find_if(
        codes, [&](const auto& code) { return code.starts_with(language + "_"); });
    refuse("{} must be one of mBART's codes, such as {}; got '{}'", key,
           near == codes.end() ? "en_XX" : *near, language);
  }
  const std::int32_t code = tokenizer_.id_of(language);
  return is_mbart50_ ? Frame{{code}, {end}} : Frame{{}, {end, code}};
}

std::vector<std::int64_t> PairFormat::framed(const std::string& text, Side side, std::int64_t limit,
                                             bool& is_cut) const {
  if (!tokenizer_.has_words())
    fail(Code::kFailedPrecondition,
         "the model has no tokenizer, so it takes only rows of input_ids and labels");
  const auto& [before, after] = side == Side::kSource ? source_frame_ : target_frame_;
  const Ids words = tokenizer_.ids_of(text, side);
  const std::int64_t room =
      std::max<std::int64_t>(limit - std::ssize(before) - std::ssize(after), 0);
  is_cut |= std::ssize(words) > room;
  std::vector<std::int64_t> ids(before.begin(), before.end());
  ids.insert(ids.end(), words.begin(), words.begin() + std::min(std::ssize(words), room));
  ids.insert(ids.end(), after.begin(), after.end());
  return ids;
}

PairFormat::Ids PairFormat::source(const std::string& text, bool& is_cut) const {
  return source(framed(text, Side::kSource, limits_.source, is_cut), is_cut);
}

PairFormat::Ids PairFormat::target(const std::string& text, bool held_out, bool& is_cut) const {
  const std::int64_t limit = held_out ? limits_.held_out_target : limits_.target;
  return target(framed(text, Side::kTarget, limit, is_cut), held_out, is_cut);
}

PairFormat::Ids PairFormat::source(const std::vector<std::int64_t>& ids, bool& is_cut) const {
  return checked(ids, limits_.source, model_.find(arch::Role::kEncoder)->vocab_size(), false,
                 is_cut);
}

PairFormat::Ids PairFormat::target(std::vector<std::int64_t> labels, bool held_out,
                                   bool& is_cut) const {
  while (labels.size() > 1 && labels.back() == kNoLabel) labels.pop_back();
  return checked(labels, held_out ? limits_.held_out_target : limits_.target, model_.vocab_size(),
                 true, is_cut);
}

TokenizedRow PairFormat::join(const Ids& source, const Ids& labels) const {
  Ids read = labels;
  std::ranges::replace(read, kNoLabel, model_.seq2seq->pad_token);
  TokenizedRow example{source, Ids(source.size(), kNoLabel)};
  example.ids.push_back(model_.seq2seq->decoder_start_token.value_or(read.back()));
  example.ids.insert(example.ids.end(), read.begin(), read.end());
  example.labels.push_back(kTargetStart);
  example.labels.insert(example.labels.end(), labels.begin(), labels.end());
  return example;
}

bool PairFormat::has_unknown(const Ids& ids, Side side) const {
  return std::ranges::count(ids, unknown_.at(side)) > 0;
}

void PairFormat::note_languages(const fs::path& folder) const {
  Json generation = Json::object();
  if (has_languages_ && !target_language_.empty()) {
    edit_json(folder / "tokenizer_config.json",
              {{"src_lang", source_language_}, {"tgt_lang", target_language_}});
    generation["decoder_start_token_id"] = target_frame_.after.back();
    if (is_mbart50_) generation["forced_bos_token_id"] = target_frame_.before.front();
  }
  if (!forced_token_.empty()) generation["forced_bos_token_id"] = tokenizer_.id_of(forced_token_);
  if (generation.empty()) return;
  generation["_from_model_config"] = nullptr;
  edit_json(folder / kGenerationFile, generation);
}

}  // namespace hone::data
