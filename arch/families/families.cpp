#include "arch/families/families.h"

#include <fmt/ranges.h>

#include <ranges>

#include "arch/families/classifiers.h"
#include "arch/lora_config.h"
#include "common/formats/model_folder.h"
#include "common/formats/tensor_files.h"

namespace hone::arch {
namespace {

Json example_for(const char* type, const char* settings) {
  Json config = Json::parse(settings);
  config["model_type"] = type;
  return config;
}

void read_quantisation(Fields& config, Architecture& model) {
  const Json settings = config.get("quantization_config", Json::object());
  if (settings.empty()) return;
  Fields stored(settings, "config.json: quantization_config");
  const auto method = stored.get<std::string>("quant_method", "bitsandbytes");
  if (method == "mxfp4" && model.count_of<Experts>() > 0) {
    model.has_mxfp4_experts = true;
    return;
  }
  if (method != "bitsandbytes" || !stored.get("load_in_4bit", false) ||
      stored.get<std::string>("bnb_4bit_quant_type", "fp4") != "nf4") {
    refuse(
        "config.json: this quantization_config is not supported; Hone reads bitsandbytes' nf4, and "
        "experts in mxfp4");
  }
  model.stored_in_4_bits = {stored.get("bnb_4bit_use_double_quant", false)};
  for (const std::string& module :
       stored.get<std::vector<std::string>>("llm_int8_skip_modules", {}))
    model.unquantised.push_back(module);
}

// Nothing unless it gives scores. PEFT itself records only the shape of their head.
std::optional<Json> head_config_of(const std::filesystem::path& adapter,
                                   const Architecture& model) {
  if (std::filesystem::exists(adapter / kHeadConfigFile))
    return read_json(adapter / kHeadConfigFile);
  if (read_json(adapter / "adapter_config.json").value("task_type", Json()) != "SEQ_CLS")
    return std::nullopt;
  if (!model.score_head) return Json::object();
  const TensorFiles files(adapter, kAdapterStem);
  const auto head =
      files.tensors().find(fmt::format("{}{}.weight", kPeftPrefix, model.score_head->output_path));
  if (head == files.tensors().end() || head->second.shape.empty()) return Json::object();
  return Json{
      {"num_labels", head->second.shape.front()}, {"id2label", nullptr}, {"problem_type", nullptr}};
}

}  // namespace

const std::map<std::string, Family>& families() {
  static const std::map<std::string, Family> kFamilies = {
#define FAMILY(name, models, example) \
  {#name, Family{models, example_for(#name, example), describe_##name}},
#include "arch/families/list.inc"
#undef FAMILY
  };
  return kFamilies;
}

Architecture parse_architecture(const Json& config) {
  Fields fields(config, "config.json");
  const auto type = fields.require<std::string>("model_type");
  refuse_original_llava(fields);
  if (!families().contains(type))
    refuse("the architecture '{}' is not supported; Hone knows {}", type,
           fmt::join(families() | std::views::keys, ", "));
  if (!fields.get("is_causal", true)) refuse("config.json: is_causal must be true");

  Architecture model = families().at(type).describe(fields);
  if (!fields.asked().contains("per_layer_config") &&
      !fields.get("per_layer_config", Json()).empty())
    refuse("config.json: per_layer_config is not supported for this family");
  model.model_type = type;
  offer_score_head(model);
  read_quantisation(fields, model);
  return model;
}

Architecture read_architecture(const std::filesystem::path& folder,
                               const std::optional<std::filesystem::path>& adapter,
                               const std::optional<Json>& head_config) {
  if (!std::filesystem::exists(folder / "config.json")) refuse("the model has no config.json");
  Json config = read_json(folder / "config.json");
  Architecture model = parse_architecture(config);
  const std::optional<Json> of_adapter = adapter ? head_config_of(*adapter, model) : std::nullopt;
  const bool is_in_files = of_adapter || asks_for_scores(config);
  if (is_in_files || head_config || model.gives_scores) {
    config.update(of_adapter.value_or(Json::object()));
    give_scores(model, config);
    const ScoreHead stored = *model.score_head;
    config.update(head_config.value_or(Json::object()));
    give_scores(model, config);
    model.score_head->replaces_stored = is_in_files && !stored.suits(model.score_head->labels);
    model.score_head->is_in_files = is_in_files;
  }
  if (!adapter) return model;

  const TensorFiles files(*adapter, kAdapterStem);
  for (const auto& [name, tensor] : files.tensors()) {
    if (!model.vocabulary_tensor(name) || tensor.shape.size() != 2 ||
        tensor.shape[0] == model.vocab_size())
      continue;
    if (model.seq2seq || tensor.shape[0] < 1)
      refuse(
          "the adapter has embeddings for {} tokens, and its base for {}; resize the base's, and "
          "save it",
          tensor.shape[0], model.vocab_size());
    model.decoder().text_input().tokens.rows = tensor.shape[0];
  }
  std::int64_t rows = 0;
  for (const auto& [module, ids] :
       read_trainable_tokens(read_json(*adapter / "adapter_config.json"), model))
    rows = std::max<std::int64_t>(rows, std::ranges::max(ids) + 1);
  if (rows > model.vocab_size()) model.take({model.vocab_size(), rows});
  return model;
}

}  // namespace hone::arch
