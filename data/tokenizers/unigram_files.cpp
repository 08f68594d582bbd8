#include "data/tokenizers/unigram_files.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_split.h>

#include "hone/internal/sentencepiece.pb.h"

namespace hone::data {
namespace {

using Pipeline = nlohmann::json;

constexpr int kMostSentinels = 100'000;

Pipeline read_pieces(const fs::path& file, int unknown_id) {
  internal::SentencePieceModel model;
  if (!model.ParseFromString(read_file(file)) || model.pieces_size() < 3)
    refuse("{} is not a SentencePiece model", file.filename().string());
  Pipeline pipeline = {{"model", {{"type", "Unigram"}, {"unk_id", unknown_id}}},
                       {"added_tokens", Pipeline::array()}};
  for (const auto& piece : model.pieces())
    pipeline["model"]["vocab"].push_back(Pipeline::array({piece.text(), piece.score()}));
  if (const std::string& table = model.normalizer().precompiled_charsmap(); !table.empty())
    pipeline["normalizer"] = {{"type", "Precompiled"},
                              {"precompiled_charsmap", absl::Base64Escape(table)}};
  return pipeline;
}

Pipeline entry(const std::string& token) { return Pipeline::array({token, 0.0}); }

}  // namespace

Pipeline t5_pipeline(const fs::path& folder, int sentinels) {
  if (sentinels > kMostSentinels)
    refuse("tokenizer_config.json: extra_ids cannot be {}", sentinels);
  Pipeline pipeline = read_pieces(folder / kT5Pieces, 2);
  Pipeline& vocabulary = pipeline["model"]["vocab"];
  for (int number = sentinels - 1; number >= 0; --number) {
    const std::string token = fmt::format("<extra_id_{}>", number);
    pipeline["added_tokens"].push_back({{"id", vocabulary.size()},
                                        {"content", token},
                                        {"single_word", false},
                                        {"lstrip", false},
                                        {"rstrip", false},
                                        {"normalized", false},
                                        {"special", true}});
    vocabulary.push_back(entry(token));
  }
  return pipeline;
}

// fairseq's four special tokens take the place of SentencePiece's three.
Pipeline mbart_pipeline(const fs::path& folder, bool fifty) {
  Pipeline pipeline = read_pieces(folder / kMbartPieces, 3);
  Pipeline& vocabulary = pipeline["model"]["vocab"];
  vocabulary.insert(vocabulary.begin(), entry("<s>"));
  for (std::size_t id = 1; const char* token : {"<pad>", "</s>", "<unk>"})
    vocabulary[id++] = entry(token);
  for (const std::string& code : mbart_languages(fifty)) vocabulary.push_back(entry(code));
  vocabulary.push_back(entry("<mask>"));
  return pipeline;
}

std::vector<std::string> mbart_languages(bool fifty) {
  std::vector<std::string> codes = absl::StrSplit(
      "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT "
      "lv_LV "
      "my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ bn_IN fa_IR he_IL hr_HR "
      "id_ID "
      "ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN th_TH tl_XX "
      "uk_UA "
      "ur_PK xh_ZA gl_ES sl_SI",
      ' ');
  if (!fifty) codes.resize(25);
  return codes;
}

}  // namespace hone::data
