#include "data/tokenizers/tokenizer_files.h"

#include <algorithm>

#include "common/base/files.h"
#include "common/formats/model_folder.h"
#include "data/files/records.h"
#include "data/tokenizers/unigram_files.h"

namespace hone::data {
namespace {

// Sorted, not ordered: a vocabulary has too many keys for Json.
using Pipeline = nlohmann::json;

constexpr const char* kWordPieces = "vocab.txt";

enum class Class {
  kAsStored,
  kGpt2,
  kQwen2,
  kQwen35,
  kLlama,
  kGemma,
  kUnigram,
  kBert,
  kRoberta,
  kMbart,
  kMbart50
};

bool is_qwen(Class type) { return type == Class::kQwen2 || type == Class::kQwen35; }

Class class_named(const std::string& name) {
  constexpr std::array<std::pair<const char*, Class>, 13> kStarts = {
      {{"BartTokenizer", Class::kRoberta},
       {"BertTokenizer", Class::kBert},
       {"DistilBertTokenizer", Class::kBert},
       {"GPT2Tokenizer", Class::kGpt2},
       {"GemmaTokenizer", Class::kGemma},
       {"LlamaTokenizer", Class::kLlama},
       {"MBart50Tokenizer", Class::kMbart50},
       {"MBartTokenizer", Class::kMbart},
       {"Qwen2Tokenizer", Class::kQwen2},
       {"Qwen3_5Tokenizer", Class::kQwen35},
       {"RobertaTokenizer", Class::kRoberta},
       {"T5Tokenizer", Class::kUnigram},
       {"XLMRobertaTokenizer", Class::kUnigram}}};
  for (const auto& [start, type] : kStarts) {
    if (name.starts_with(start)) return type;
  }
  return Class::kAsStored;
}

// As the tokenizer's config has it, or else the model's; empty if neither does.
std::string class_in_files(const fs::path& folder) {
  for (const char* file : {"tokenizer_config.json", "config.json"}) {
    if (const auto name =
            Fields(read_optional_json(folder / file), file).find<std::string>("tokenizer_class"))
      return *name;
  }
  return "";
}

Pipeline read_stored(const fs::path& folder, Class type, Fields& config) {
  if (fs::exists(folder / "tokenizer.json")) {
    return parse_object<Pipeline>(read_file(folder / "tokenizer.json"), "tokenizer.json");
  }
  if (type == Class::kUnigram && fs::exists(folder / kT5Pieces))
    return t5_pipeline(folder, config.get("extra_ids", 100));
  if ((type == Class::kMbart || type == Class::kMbart50) && fs::exists(folder / kMbartPieces))
    return mbart_pipeline(folder, type == Class::kMbart50);
  if (type == Class::kBert && fs::exists(folder / kWordPieces)) {
    Pipeline vocab = Pipeline::object();
    for_each_line(folder / kWordPieces, [&](std::int64_t number, std::string_view line) {
      vocab[std::string(line)] = number - 1;
      return true;
    });
    return {{"model", {{"vocab", vocab}}}, {"added_tokens", Pipeline::array()}};
  }
  if (type == Class::kAsStored || !fs::exists(folder / "merges.txt")) {
    fail(Code::kFailedPrecondition,
         "Hone reads a tokenizer of the class '{}' only from a tokenizer.json; saving it with "
         "transformers writes that file",
         class_in_files(folder));
  }
  Pipeline merges = Pipeline::array();
  for_each_line(folder / "merges.txt", [&](std::int64_t, std::string_view line) {
    if (!line.starts_with("#version")) merges.push_back(line);
    return true;
  });
  const auto vocab = parse_object<Pipeline>(read_file(folder / "vocab.json"), "vocab.json");
  return {{"model", {{"vocab", vocab}, {"merges", merges}}}, {"added_tokens", Pipeline::array()}};
}

Pipeline byte_level(bool add_prefix_space, bool use_regex) {
  return {{"type", "ByteLevel"},
          {"add_prefix_space", add_prefix_space},
          {"trim_offsets", false},
          {"use_regex", use_regex}};
}

void rebuild_byte_level(Pipeline& pipeline, Class type, Fields& config) {
  const bool add_prefix_space = config.get("add_prefix_space", false);
  pipeline["decoder"] = byte_level(true, true);
  if (!is_qwen(type)) {
    pipeline["normalizer"] = nullptr;
    pipeline["pre_tokenizer"] = byte_level(add_prefix_space, true);
    return;
  }
  const Pipeline split = {
      {"type", "Split"},
      {"pattern", {{"Regex", type == Class::kQwen2 ? kQwenPattern : kQwen35Pattern}}},
      {"behavior", "Isolated"},
      {"invert", false}};
  pipeline["normalizer"] = {{"type", "NFC"}};
  pipeline["pre_tokenizer"] = {{"type", "Sequence"},
                               {"pretokenizers", {split, byte_level(add_prefix_space, false)}}};
}

// From SentencePiece's pieces back to text.
Pipeline joining_steps() {
  return {{{"type", "Replace"}, {"pattern", {{"String", "▁"}}}, {"content", " "}},
          {{"type", "ByteFallback"}},
          {{"type", "Fuse"}}};
}

void rebuild_llama(Pipeline& pipeline, Fields& config) {
  const bool add_prefix_space = config.get("add_prefix_space", true);
  const char* when = config.get("legacy", false) ? "always" : "first";
  pipeline["model"]["fuse_unk"] = pipeline["model"]["byte_fallback"] = true;
  pipeline["normalizer"] = nullptr;
  pipeline["pre_tokenizer"] = {{"type", "Metaspace"},
                               {"replacement", "▁"},
                               {"prepend_scheme", add_prefix_space ? when : "never"},
                               {"split", false}};
  Pipeline steps = joining_steps();
  if (add_prefix_space) {
    steps.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  }
  pipeline["decoder"] = {{"type", "Sequence"}, {"decoders", steps}};
}

// No space is left for its split to find, so merges go across words.
void rebuild_gemma(Pipeline& pipeline) {
  pipeline["model"]["fuse_unk"] = pipeline["model"]["byte_fallback"] = true;
  if (pipeline["model"]["vocab"].contains("<unk>")) pipeline["model"]["unk_token"] = "<unk>";
  pipeline["normalizer"] = {{"type", "Replace"}, {"pattern", {{"String", " "}}}, {"content", "▁"}};
  pipeline["pre_tokenizer"] = {{"type", "Split"},
                               {"pattern", {{"String", " "}}},
                               {"behavior", "MergedWithPrevious"},
                               {"invert", false}};
  pipeline["decoder"] = {{"type", "Sequence"}, {"decoders", joining_steps()}};
}

// Of the stored normalisers, only SentencePiece's own table stays.
void rebuild_unigram(Pipeline& pipeline, Fields& config) {
  const Pipeline stored = std::exchange(pipeline["normalizer"], nullptr);
  for (const Pipeline& step :
       stored.contains("normalizers") ? stored["normalizers"] : Pipeline::array({stored})) {
    if (step.contains("precompiled_charsmap")) pipeline["normalizer"] = step;
  }
  const Pipeline metaspace = {
      {"type", "Metaspace"},
      {"replacement", "▁"},
      {"prepend_scheme", config.get("add_prefix_space", true) ? "always" : "never"},
      {"split", true}};
  pipeline["pre_tokenizer"] = {{"type", "Sequence"},
                               {"pretokenizers", {{{"type", "WhitespaceSplit"}}, metaspace}}};
  pipeline["decoder"] = metaspace;
}

// mBART's class has no normaliser at all, and mBART-50's splits at spaces alone.
void rebuild_mbart(Pipeline& pipeline, Class type, Fields& config) {
  rebuild_unigram(pipeline, config);
  const Pipeline table = std::exchange(pipeline["normalizer"], nullptr);
  if (type == Class::kMbart) return;
  Pipeline steps =
      Pipeline::array({{{"type", "Replace"}, {"pattern", {{"Regex", " {2,}"}}}, {"content", " "}}});
  if (!table.is_null()) steps.insert(steps.begin(), table);
  pipeline["normalizer"] = {{"type", "Sequence"}, {"normalizers", steps}};
  pipeline["pre_tokenizer"] = pipeline["decoder"];
}

// A token is written as its text, or as an object with `content` and options.
std::string content_of(const Json& token) {
  return token.is_object() ? token.at("content") : token;
}

// The step that puts an encoder's two special tokens around its texts.
Pipeline enclosing(const char* type, const Pipeline& pipeline, Fields& config, const char* first,
                   const char* last) {
  const auto token = [&](const char* role, const char* usual) {
    const std::string text = content_of(config.get<Json>(role, usual));
    return Pipeline::array({text, pipeline["model"]["vocab"].at(text)});
  };
  return {{"type", type}, {"cls", token("cls_token", first)}, {"sep", token("sep_token", last)}};
}

void rebuild_bert(Pipeline& pipeline, Fields& config) {
  pipeline["model"] = {{"type", "WordPiece"},
                       {"vocab", std::move(pipeline["model"]["vocab"])},
                       {"unk_token", content_of(config.get<Json>("unk_token", "[UNK]"))},
                       {"continuing_subword_prefix", "##"},
                       {"max_input_chars_per_word", 100}};
  const auto strips_accents = config.find<bool>("strip_accents");
  pipeline["normalizer"] = {
      {"type", "BertNormalizer"},
      {"clean_text", true},
      {"handle_chinese_chars", config.get("tokenize_chinese_chars", true)},
      {"strip_accents", strips_accents ? Pipeline(*strips_accents) : Pipeline()},
      {"lowercase", config.get("do_lower_case", true)}};
  pipeline["pre_tokenizer"] = {{"type", "BertPreTokenizer"}};
  pipeline["decoder"] = {{"type", "WordPiece"}, {"prefix", "##"}, {"cleanup", true}};
  if (pipeline["post_processor"].is_null())
    pipeline["post_processor"] = enclosing("BertProcessing", pipeline, config, "[CLS]", "[SEP]");
}

// Some repositories name Llama's class for a byte-level vocabulary, which that class would garble.
bool is_sentencepiece(const Pipeline& pipeline) { return pipeline["model"]["vocab"].contains("▁"); }

void rebuild(Pipeline& pipeline, Class type, Fields& config) {
  if (type == Class::kBert) return rebuild_bert(pipeline, config);
  if (type == Class::kUnigram) return rebuild_unigram(pipeline, config);
  if (type == Class::kMbart || type == Class::kMbart50)
    return rebuild_mbart(pipeline, type, config);
  if (type == Class::kAsStored || (type == Class::kLlama && !is_sentencepiece(pipeline))) return;
  Pipeline& model = pipeline["model"];
  model = {{"type", "BPE"},
           {"vocab", std::move(model["vocab"])},
           {"merges", std::move(model["merges"])}};
  if (type == Class::kLlama) {
    rebuild_llama(pipeline, config);
  } else if (type == Class::kGemma) {
    rebuild_gemma(pipeline);
  } else {
    rebuild_byte_level(pipeline, type, config);
  }
  if (type == Class::kRoberta && pipeline["post_processor"].is_null()) {
    pipeline["post_processor"] = enclosing("RobertaProcessing", pipeline, config, "<s>", "</s>");
    pipeline["post_processor"].update({{"trim_offsets", false}, {"add_prefix_space", false}});
  }
}

// Masks are found by offsets, which must therefore cover spaces too.
void keep_whole_offsets(Pipeline& step) {
  if (step.contains("trim_offsets")) step["trim_offsets"] = false;
  if (!step.contains("processors")) return;
  for (Pipeline& inner : step["processors"]) keep_whole_offsets(inner);
}

// Of the pipeline's added tokens, by their text.
using Places = std::multimap<std::string, std::size_t>;

// The library gives the token its id: the vocabulary's, or else the next free one.
void add_token(Pipeline& pipeline, Places& places, const Json& token, bool replace) {
  Pipeline entry = {
      {"id", 0},         {"content", content_of(token)}, {"single_word", false}, {"lstrip", false},
      {"rstrip", false}, {"normalized", false},          {"special", true}};
  for (const char* option : {"single_word", "lstrip", "rstrip", "normalized", "special"}) {
    if (token.contains(option)) entry[option] = token[option].get<bool>();
  }
  Pipeline& added = pipeline["added_tokens"];
  for (std::size_t at = places.size(); at < added.size(); ++at)
    places.emplace(added[at].at("content"), at);
  if (const auto same = places.find(entry["content"]); same == places.end()) {
    added.push_back(entry);
  } else if (replace) {
    added[same->second] = entry;
  }
}

Json with_class_defaults(const Json& config, Class type) {
  const std::string end = "<|endoftext|>";
  Json merged = Json::object();
  if (type == Class::kGpt2) merged = {{"unk_token", end}, {"bos_token", end}, {"eos_token", end}};
  if (is_qwen(type)) merged = {{"unk_token", end}, {"eos_token", end}, {"pad_token", end}};
  if (type == Class::kLlama) {
    merged = {{"unk_token", "<unk>"}, {"bos_token", "<s>"}, {"eos_token", "</s>"}};
  }
  if (type == Class::kGemma) {
    merged = {{"unk_token", "<unk>"},
              {"bos_token", "<bos>"},
              {"eos_token", "<eos>"},
              {"pad_token", "<pad>"},
              {"mask_token", "<mask>"}};
  }
  if (type == Class::kBert) {
    merged = {{"unk_token", "[UNK]"},
              {"sep_token", "[SEP]"},
              {"pad_token", "[PAD]"},
              {"cls_token", "[CLS]"},
              {"mask_token", "[MASK]"}};
  }
  if (type == Class::kUnigram)
    merged = {{"unk_token", "<unk>"}, {"eos_token", "</s>"}, {"pad_token", "<pad>"}};
  if (type == Class::kRoberta || type == Class::kMbart || type == Class::kMbart50) {
    merged = {{"bos_token", "<s>"},
              {"eos_token", "</s>"},
              {"unk_token", "<unk>"},
              {"pad_token", "<pad>"},
              {"mask_token", {{"content", "<mask>"}, {"lstrip", type != Class::kRoberta}}}};
  }
  merged.update(config);
  return merged;
}

std::map<std::string, std::string> add_tokens(Pipeline& pipeline, Fields config,
                                              const Json& legacy_ids) {
  Places places;
  std::map<std::int64_t, Json> by_id;
  for (const auto& [text, id] : legacy_ids.items()) by_id[id] = text;
  const Json described = config.get("added_tokens_decoder", Json::object());
  for (const auto& [id, token] : described.items())
    by_id[parse_json(id, "added_tokens_decoder")] = token;
  for (const auto& [id, token] : by_id) add_token(pipeline, places, token, token.is_object());

  std::map<std::string, std::string> named;
  for (const char* role : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token",
                           "cls_token", "mask_token"}) {
    if (const auto token = config.find<Json>(role)) {
      add_token(pipeline, places, *token, false);
      named[role] = content_of(*token);
    }
  }
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    for (const Json& token : config.get(key, Json::array()))
      add_token(pipeline, places, token, false);
  }
  return named;
}

std::map<std::string, std::string> read_templates(const fs::path& folder, Fields& config,
                                                  bool has_processor) {
  std::map<std::string, std::string> templates;
  const auto add_stored = [&](Fields settings) {
    const Json stored = settings.get("chat_template", Json::array());
    if (stored.is_string()) {
      templates.try_emplace(kDefaultTemplate, stored.get<std::string>());
      return;
    }
    for (const auto& [name, entry] : stored.items()) {
      templates.try_emplace(stored.is_object() ? name : entry.at("name").get<std::string>(),
                            (stored.is_object() ? entry : entry.at("template")).get<std::string>());
    }
  };
  const auto add_processors = [&] {
    for (const char* file : {"chat_template.json", "processor_config.json"})
      add_stored(Fields(read_optional_json(folder / file), file));
  };
  if (has_processor) add_processors();
  if (fs::exists(folder / "chat_template.jinja"))
    templates.try_emplace(kDefaultTemplate, read_file(folder / "chat_template.jinja"));
  for (const fs::path& file : list_folder(folder / kTemplatesFolder)) {
    if (file.extension() == ".jinja") templates.try_emplace(file.stem(), read_file(file));
  }
  if (templates.empty()) add_stored(config);
  if (templates.empty()) add_processors();
  return templates;
}

// Those that change the tokens, without the options that change only offsets.
Pipeline splitting_of(const Pipeline& pipeline) {
  Pipeline flat = Pipeline{{"normalizer", pipeline.value("normalizer", Pipeline())},
                           {"pre_tokenizer", pipeline.value("pre_tokenizer", Pipeline())}}
                      .flatten();
  std::erase_if(flat.get_ref<Pipeline::object_t&>(),
                [](const auto& entry) { return entry.first.ends_with("/trim_offsets"); });
  return flat;
}

}  // namespace

bool has_tokenizer(const fs::path& folder) {
  return fs::exists(folder / "tokenizer.json") || fs::exists(folder / kT5Pieces) ||
         fs::exists(folder / kMbartPieces) || fs::exists(folder / kWordPieces) ||
         (fs::exists(folder / "vocab.json") && fs::exists(folder / "merges.txt"));
}

std::string tokenizer_class(const fs::path& folder, const arch::TokenizerRules& rules) {
  const std::string named = class_in_files(folder);
  return rules.ignores_named_class || named.empty() ? rules.default_class : named;
}

TokenizerDefinition read_tokenizer(const fs::path& folder, const arch::TokenizerRules& rules) try {
  Json settings = read_optional_json(folder / "tokenizer_config.json");
  if (!settings.contains("added_tokens_decoder")) {
    settings.update(read_optional_json(folder / "special_tokens_map.json"));
  }
  Fields config(settings, "tokenizer_config.json");
  const Class type = class_named(tokenizer_class(folder, rules));

  Pipeline pipeline = read_stored(folder, type, config);
  rebuild(pipeline, type, config);
  pipeline["padding"] = pipeline["truncation"] = nullptr;
  keep_whole_offsets(pipeline["post_processor"]);

  TokenizerDefinition definition;
  definition.named_tokens =
      add_tokens(pipeline, Fields(with_class_defaults(settings, type), config.source()),
                 read_optional_json(folder / "added_tokens.json"));
  if (type == Class::kMbart || type == Class::kMbart50) {
    Places places;
    for (const std::string& code : mbart_languages(type == Class::kMbart50))
      add_token(pipeline, places, code, false);
  }
  definition.cleans_spaces =
      config.get("clean_up_tokenization_spaces", false) && !pipeline["model"].contains("merges");
  for (const Pipeline& token : pipeline["added_tokens"]) {
    definition.added_tokens.insert(token.at("content").get<std::string>());
  }
  definition.pipeline = pipeline.dump();
  definition.chat_templates = read_templates(folder, config, rules.has_processor);
  definition.splits_special_tokens = config.get("split_special_tokens", false);
  return definition;
} catch (const Json::exception& error) {
  refuse("the tokenizer's files are not in the expected form: {}", hone::describe(error));
}

void settle_tokenizer(const fs::path& folder, const arch::TokenizerRules& rules) try {
  if (!fs::exists(folder / "tokenizer.json")) return;

  Json settings = read_optional_json(folder / "tokenizer_config.json");
  Fields config(settings, "tokenizer_config.json");
  const Class type = class_named(tokenizer_class(folder, rules));
  Pipeline pipeline = read_stored(folder, type, config);
  const Pipeline stored = splitting_of(pipeline);
  const bool is_as_stored =
      type == Class::kAsStored || (type == Class::kLlama && !is_sentencepiece(pipeline));
  rebuild(pipeline, type, config);
  if (splitting_of(pipeline) != stored) write_file(folder / "tokenizer.json", pipeline.dump());

  // The class that the name stands for by itself.
  const Class named = class_named(class_in_files(folder));
  if (is_as_stored ? named == Class::kAsStored : named == type) return;
  if (is_as_stored) {
    // The new class has no tokens of its own.
    for (const auto& [role, token] : read_tokenizer(folder, rules).named_tokens) {
      if (!settings.contains(role)) settings[role] = token;
    }
  }
  settings["tokenizer_class"] = is_as_stored ? "PreTrainedTokenizerFast" : rules.default_class;
  write_json(folder / "tokenizer_config.json", settings);
} catch (const Json::exception& error) {
  refuse("the tokenizer's files are not in the expected form: {}", hone::describe(error));
}

}  // namespace hone::data
