#include "data/tokenizers/marian_tokenizer.h"

#include <absl/strings/str_replace.h>

#include <algorithm>

#include "common/base/json.h"
#include "common/base/text.h"

namespace hone::data {
namespace {

bool setting(const fs::path& folder, const std::string& key) {
  return Fields(read_optional_json(folder / "tokenizer_config.json"), "tokenizer_config.json")
      .get(key, false);
}

std::string read_part(const fs::path& file) {
  if (!fs::exists(file))
    fail(Code::kFailedPrecondition, "Marian's tokenizer lacks {}", file.filename().string());
  return read_file(file);
}

}  // namespace

MarianTokenizer::Side::Side(const fs::path& model_file, const fs::path& vocabulary_file)
    : model(read_part(model_file), model_file.filename()) {
  const std::string name = vocabulary_file.filename();
  const auto vocabulary = parse_object<nlohmann::json>(read_part(vocabulary_file), name);
  for (const auto& [piece, id] : vocabulary.items()) {
    if (!id.is_number_unsigned() || id > INT32_MAX) refuse("{}: '{}' has no valid id", name, piece);
    ids[piece] = id;
    pieces[id] = piece;
  }
  if (!ids.contains("<unk>") || !ids.contains("</s>")) refuse("{} lacks <unk> or </s>", name);
}

void MarianTokenizer::Side::add(const std::string& piece, std::vector<std::int32_t>& to) const {
  const auto found = ids.find(piece);
  to.push_back(found == ids.end() ? ids.at("<unk>") : found->second);
}

// A multilingual model's text opens with its target's code, as in `>>fra<<`.
void MarianTokenizer::Side::add_text(std::string_view text, std::vector<std::int32_t>& to) const {
  if (const std::size_t end = text.find("<<");
      text.starts_with(">>") && end != std::string_view::npos) {
    add(std::string(text.substr(0, end + 2)), to);
    text.remove_prefix(end + 2);
  }
  for (const std::string& piece : model.split(text)) add(piece, to);
}

MarianTokenizer::MarianTokenizer(const fs::path& folder)
    : source_(folder / "source.spm", folder / "vocab.json"),
      target_(folder / "target.spm",
              folder / (setting(folder, "separate_vocabs") ? "target_vocab.json" : "vocab.json")),
      cleans_spaces_(setting(folder, "clean_up_tokenization_spaces")) {
  for (const char* token : {"</s>", "<unk>", "<pad>"}) add_whole(token, {}, true);
  try {
    const Json older = read_optional_json(folder / "added_tokens.json");
    for (const auto& [token, id] : older.items()) add_whole(token, id.get<std::int32_t>(), false);
    const Json described = read_optional_json(folder / "tokenizer_config.json")
                               .value("added_tokens_decoder", Json::object());
    for (const auto& [id, token] : described.items())
      add_whole(token.at("content"), parse_json(id, "added_tokens_decoder").get<std::int32_t>(),
                token.value("special", false));
  } catch (const Json::exception& error) {
    refuse("the tokenizer's added tokens are not in the expected form: {}", hone::describe(error));
  }
}

void MarianTokenizer::add_whole(const std::string& token, std::optional<std::int32_t> id,
                                bool is_special) {
  if (token.empty()) refuse("the tokenizer has an empty added token");
  whole_tokens_[token] |= is_special;
  for (Side* side : {&source_, &target_}) {
    if (id && side->ids.emplace(token, *id).second) side->pieces[*id] = token;
  }
}

std::vector<std::int32_t> MarianTokenizer::encode(std::string_view text, bool is_target) const {
  const Side& side = is_target ? target_ : source_;
  std::vector<std::int32_t> ids;
  for (std::size_t at = 0; at < text.size();) {
    // Of those that match, the longest comes last.
    const std::string* whole = nullptr;
    for (auto entry = whole_tokens_.lower_bound({text[at]});
         entry != whole_tokens_.end() && entry->first.front() == text[at]; ++entry) {
      if (text.substr(at).starts_with(entry->first)) whole = &entry->first;
    }
    if (!whole) {
      ++at;
      continue;
    }
    side.add_text(text.substr(0, at), ids);
    side.add(*whole, ids);
    text.remove_prefix(std::exchange(at, 0) + whole->size());
  }
  side.add_text(text, ids);
  return ids;
}

std::string MarianTokenizer::decode(std::span<const std::int32_t> ids, bool is_target,
                                    bool keep_special_tokens) const {
  const Side& side = is_target ? target_ : source_;
  std::string text;
  for (const std::int32_t id : ids) {
    const auto found = side.pieces.find(id);
    const std::string piece = found == side.pieces.end() ? "<unk>" : found->second;
    if (keep_special_tokens || !whole_tokens_.contains(piece) || !whole_tokens_.at(piece))
      text += piece;
  }
  return std::string(stripped(absl::StrReplaceAll(text, {{"▁", " "}})));
}

std::int32_t MarianTokenizer::id_of(const std::string& token) const {
  if (!target_.ids.contains(token))
    refuse("'{}' is not one token of this model's tokenizer", token);
  return target_.ids.at(token);
}

}  // namespace hone::data
