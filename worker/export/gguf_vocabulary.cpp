#include "worker/export/gguf_vocabulary.h"

#include <absl/strings/str_replace.h>

#include <map>

#include "data/chat/chat_template.h"
#include "data/chat/text_files.h"
#include "data/tokenizers/tokenizer.h"

namespace hone::exports {
namespace {

using Pipeline = nlohmann::json;

enum TokenType : std::int32_t {
  kNormal = 1,
  kUnknown = 2,
  kControl = 3,
  kUserDefined = 4,
  kUnused = 5,
  kByte = 6
};

std::vector<Pipeline> steps_of(const Pipeline& stage, const char* key) {
  if (stage.is_null()) return {};
  return stage.contains(key) ? stage[key].get<std::vector<Pipeline>>()
                             : std::vector<Pipeline>(1, stage);
}

// Tekken's and o200k's, which cut a word where its case changes.
std::string pattern_by_case(std::string_view after_a_word, std::string_view number) {
  return fmt::format(
      R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|{4}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
      R"([^\r\n\p{L}\p{N}]?)", R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])",
      after_a_word, number);
}

// llama.cpp does not read a pattern, but has a name for each that it knows.
std::string name_of_split(const Pipeline& pipeline) {
  // Under Llama 3's name, a word that is a token is taken whole, whatever the merges say.
  const bool takes_words_whole = pipeline["model"].value("ignore_merges", false);
  const std::map<std::string, std::string> names = {
      {"bytes with their own split;", "gpt-2"},
      {"digits;bytes with their own split;", "smollm"},
      {std::string(data::kQwenPattern) + ";bytes;", "qwen2"},
      {std::string(data::kQwen35Pattern) + ";bytes;", "qwen35"},
      {absl::StrReplaceAll(data::kQwenPattern, {{R"(|\p{N}|)", R"(|\p{N}{1,3}|)"}}) + ";bytes;",
       takes_words_whole ? "llama-bpe" : "dbrx"},
      {pattern_by_case("", R"(\p{N})") + ";bytes;", "tekken"},
      {pattern_by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", R"(\p{N}{1,3})") + ";bytes;", "gpt-4o"}};
  std::string steps;
  for (const Pipeline& step :
       steps_of(pipeline.value("pre_tokenizer", Pipeline()), "pretokenizers")) {
    if (step["type"] == "Split" && step["pattern"].contains("Regex"))
      steps += step["pattern"]["Regex"].get<std::string>();
    if (step["type"] == "Digits" && step.value("individual_digits", false)) steps += "digits";
    if (step["type"] == "ByteLevel" && !step.value("add_prefix_space", false))
      steps += step.value("use_regex", true) ? "bytes with their own split" : "bytes";
    steps += ";";
  }
  if (!names.contains(steps))
    refuse(
        "the tokenizer splits text in a way that Hone knows no name of llama.cpp's for; export it "
        "as merged, and convert that");
  return names.at(steps);
}

// Each as its two parts with a space between.
std::vector<std::string> merges_of(const Pipeline& pipeline) {
  std::vector<std::string> merges;
  for (const Pipeline& merge : pipeline["model"]["merges"])
    merges.push_back(merge.is_string() ? merge.get<std::string>()
                                       : fmt::format("{} {}", merge[0].get<std::string>(),
                                                     merge[1].get<std::string>()));
  return merges;
}

class Vocabulary {
 public:
  Vocabulary(const fs::path& folder, const arch::Architecture& config)
      : rules_(*config.gguf),
        tokenizer_(data::read_tokenizer(folder, config.tokenizer)),
        pipeline_(Pipeline::parse(tokenizer_.definition().pipeline)),
        types_(config.vocab_size(), kUnused) {
    if (!pipeline_["model"].contains("merges")) refuse("GGUF takes only a BPE tokenizer from Hone");
    has_pieces_ = pipeline_["model"]["vocab"].contains("▁");
    for (std::int64_t id = 0; id < config.vocab_size(); ++id)
      tokens_.push_back(fmt::format("[PAD{}]", id));
    for (const auto& [text, id] : pipeline_["model"]["vocab"].items())
      set(id, text,
          has_pieces_ && text.size() == 6 && text.starts_with("<0x") && text.ends_with('>')
              ? kByte
              : kNormal);
    for (const Pipeline& token : pipeline_["added_tokens"])
      set(id_of(token["content"]), token["content"], type_of_added(token));
  }

  void describe_tokens(GgufFile& file) const {
    const bool is_own = has_pieces_ && !rules_.pieces_by_merges.empty();
    file.set_text("tokenizer.ggml.model", is_own        ? rules_.pieces_by_merges
                                          : has_pieces_ ? "llama"
                                                        : "gpt2");
    file.set_text("tokenizer.ggml.pre", has_pieces_ ? "default" : name_of_split(pipeline_));
    file.set_list("tokenizer.ggml.tokens", tokens_);
    file.set_list("tokenizer.ggml.token_type", types_);
    if (is_own || !has_pieces_) return file.set_list("tokenizer.ggml.merges", merges_of(pipeline_));

    // For SentencePiece's kind, llama.cpp joins the pair that makes the token of the highest score.
    const std::vector<std::string> merges = merges_of(pipeline_);
    std::vector<float> scores(tokens_.size(), -1e9F);
    for (std::size_t rank = merges.size(); rank-- > 0;) {
      const std::size_t id = pipeline_["model"]["vocab"].value(
          absl::StrReplaceAll(merges[rank], {{" ", ""}}), scores.size());
      if (id < scores.size()) scores[id] = -static_cast<float>(rank);
    }
    file.set_list("tokenizer.ggml.scores", scores);
    const std::int32_t first = tokenizer_.encode("a", false).front().id;
    file.set_switch("tokenizer.ggml.add_space_prefix", tokens_.at(first).starts_with("▁"));
  }

  void describe_roles(std::vector<std::int32_t> stops, GgufFile& file, Reporter& reporter) const {
    for (const auto& [role, key] :
         {std::pair("bos_token", "bos"), std::pair("unk_token", "unknown"),
          std::pair("pad_token", "padding")}) {
      if (!named(role).empty() && std::cmp_less(id_of(named(role)), tokens_.size()))
        file.set_count(fmt::format("tokenizer.ggml.{}_token_id", key), id_of(named(role)));
    }
    const std::vector<data::Token> framed = tokenizer_.encode("a", true);
    const auto is_added = [](const data::Token& token) {
      return token.source.end == token.source.begin;
    };
    // llama.cpp adds these to a chat too, which is trained with only what its template writes.
    const std::optional<std::string> opening = opening_of_chats();
    file.set_switch(
        "tokenizer.ggml.add_bos_token",
        is_added(framed.front()) && (!opening || opening->starts_with(named("bos_token"))));
    file.set_switch("tokenizer.ggml.add_eos_token", is_added(framed.back()) && !opening);

    // It stops at three tokens. The first is also the template's eos_token, and the last were
    // learnt last.
    std::ranges::reverse(stops);
    if (!named("eos_token").empty()) {
      std::erase(stops, id_of(named("eos_token")));
      stops.insert(stops.begin(), id_of(named("eos_token")));
    }
    std::erase_if(stops, [&](std::int32_t id) { return id < 0 || id >= std::ssize(tokens_); });
    for (const char* key : {"eos", "eot", "eom"}) {
      if (stops.empty()) return;
      file.set_count(fmt::format("tokenizer.ggml.{}_token_id", key), stops.front());
      stops.erase(stops.begin());
    }
    for (const std::int32_t id : stops)
      reporter.warn("GGUF names three stop tokens, which leaves out {}", tokens_[id]);
  }

  void describe_templates(GgufFile& file) const {
    std::vector<std::string> others;
    for (auto [name, source] : tokenizer_.definition().chat_templates) {
      // llama.cpp would take the token of id 11 for it.
      if (named("bos_token").empty()) source = data::with_variable(source, "bos_token", "");
      const bool is_default = name == data::kDefaultTemplate;
      file.set_text("tokenizer.chat_template" + (is_default ? "" : "." + name), source);
      if (!is_default) others.push_back(name);
    }
    if (!others.empty()) file.set_list("tokenizer.chat_templates", others);
  }

 private:
  // Nothing without a template that Hone can render.
  std::optional<std::string> opening_of_chats() const try {
    const data::TokenizerDefinition& definition = tokenizer_.definition();
    const auto source = definition.chat_templates.find(data::kDefaultTemplate);
    if (source == definition.chat_templates.end()) return std::nullopt;
    return data::ChatTemplate(source->second, definition.named_tokens, 0, false).prompt_prefix();
  } catch (const Error&) {
    return std::nullopt;
  }

  TokenType type_of_added(const Pipeline& token) const {
    const std::string text = token["content"];
    if (has_pieces_ && text == named("unk_token")) return kUnknown;
    if (token["special"] == true)
      return std::ranges::count(rules_.shown_tokens, text) > 0 ? kUserDefined : kControl;
    // Gemma lists its runs of spaces here, but merges make them, and they must print as spaces.
    return has_pieces_ && text.starts_with("▁") ? kNormal : kUserDefined;
  }

  // A token without a row in the embeddings is left out.
  void set(std::size_t id, const std::string& text, TokenType type) {
    if (id >= tokens_.size()) return;
    tokens_[id] = text;
    types_[id] = type;
  }

  std::string named(const std::string& role) const {
    const auto& names = tokenizer_.definition().named_tokens;
    return names.contains(role) ? names.at(role) : "";
  }

  // Encoding it may put a space before it.
  std::int32_t id_of(const std::string& token) const {
    const Pipeline& listed = pipeline_["model"]["vocab"];
    return listed.contains(token) ? listed[token].get<std::int32_t>()
                                  : tokenizer_.encode(token, false).back().id;
  }

  const arch::GgufRules& rules_;
  data::Tokenizer tokenizer_;
  Pipeline pipeline_;
  bool has_pieces_;
  std::vector<std::string> tokens_;
  std::vector<std::int32_t> types_;
};

}  // namespace

void describe_vocabulary(const fs::path& folder, const arch::Architecture& config, GgufFile& file,
                         Reporter& reporter) {
  if (!data::has_tokenizer(folder))
    refuse("GGUF needs the model's tokenizer, and it has no tokenizer.json");
  const Vocabulary vocabulary(folder, config);
  vocabulary.describe_tokens(file);
  vocabulary.describe_roles(data::read_stop_tokens(folder), file, reporter);
  vocabulary.describe_templates(file);
}

}  // namespace hone::exports
