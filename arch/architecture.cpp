#include "arch/architecture.h"

#include <absl/strings/str_replace.h>

#include <cmath>
#include <map>
#include <ranges>

#include "arch/families/config_fields.h"
#include "common/formats/model_folder.h"
#include "common/formats/tensor_files.h"

namespace hone::arch {
namespace {

// Where the families that share Llama's assembly have different defaults.
struct Defaults {
  std::int64_t context = 0;
  std::optional<std::int64_t> kv_heads;
  std::optional<std::int64_t> head_dim;
};

ModelConfig read_llama_like(Fields& fields, const Defaults& defaults) {
  ModelConfig config;
  config.vocab_size = read_size(fields, "vocab_size");
  config.hidden_size = read_size(fields, "hidden_size");
  config.intermediate_size = read_size(fields, "intermediate_size");
  config.heads = read_size(fields, "num_attention_heads");
  const bool null_means_all = fields.mentions("num_key_value_heads");
  config.kv_heads =
      read_size(fields, "num_key_value_heads",
                null_means_all ? config.heads : defaults.kv_heads.value_or(config.heads));
  config.head_dim =
      read_size(fields, "head_dim", defaults.head_dim.value_or(config.hidden_size / config.heads));
  if (config.heads % config.kv_heads != 0 || config.head_dim % 2 != 0) {
    refuse(
        "config.json: num_key_value_heads must divide num_attention_heads, and head_dim be even");
  }
  config.context = read_size(fields, "max_position_embeddings", defaults.context);
  config.blocks.assign(read_size(fields, "num_hidden_layers", {}, kMostBlocks),
                       {.attention_scale = 1 / std::sqrt(config.head_dim)});
  config.activation = read_activation(fields, "hidden_act", "silu");
  config.gated_mlp = true;
  config.norm_epsilon = fields.get("rms_norm_eps", 1e-6);
  config.rope = read_rope(fields, config.head_dim, config.context);
  config.tied_embeddings = fields.get("tie_word_embeddings", false);
  config.attention_dropout = read_dropout(fields, "attention_dropout", 0);
  if (const auto index = fields.find<std::int64_t>("pad_token_id")) {
    config.padding_index = *index < 0 ? *index + config.vocab_size : *index;
  }
  config.peft_targets = {"q_proj", "v_proj"};
  return config;
}

std::int64_t read_window(Fields& fields) {
  return fields.get<std::int64_t>("sliding_window", fields.mentions("sliding_window") ? 0 : 4096);
}

void read_qwen_windows(Fields& fields, ModelConfig& config) {
  const std::int64_t window = fields.get("use_sliding_window", false) ? read_window(fields) : 0;
  const auto first_sliding = fields.get<std::size_t>("max_window_layers", 28);
  const auto types = fields.find<std::vector<std::string>>("layer_types");
  if (types && types->size() != config.blocks.size()) {
    refuse("config.json: layer_types does not have num_hidden_layers entries");
  }
  for (std::size_t i = 0; i < config.blocks.size(); ++i) {
    const bool slides = types ? (*types)[i] == "sliding_attention" : i >= first_sliding;
    if (types && !slides && (*types)[i] != "full_attention") {
      refuse("config.json: layer_types '{}' is not supported", (*types)[i]);
    }
    if (slides) config.blocks[i].window = window;
  }
}

ModelConfig read_llama(Fields& fields) {
  ModelConfig config = read_llama_like(fields, {.context = 2048});
  config.qkv_bias = config.output_bias = fields.get("attention_bias", false);
  config.mlp_bias = fields.get("mlp_bias", false);
  return config;
}

ModelConfig read_mistral(Fields& fields) {
  if (fields.mentions("layer_types"))
    refuse("config.json: layer_types is not supported for mistral");
  ModelConfig config = read_llama_like(fields, {.context = 131072, .kv_heads = 8});
  for (auto& block : config.blocks) block.window = read_window(fields);
  return config;
}

ModelConfig read_qwen2(Fields& fields) {
  ModelConfig config = read_llama_like(fields, {.context = 32768, .kv_heads = 32});
  config.qkv_bias = true;
  read_qwen_windows(fields, config);
  return config;
}

ModelConfig read_qwen3(Fields& fields) {
  ModelConfig config = read_llama_like(fields, {.context = 32768, .kv_heads = 32, .head_dim = 128});
  config.qkv_bias = config.output_bias = fields.get("attention_bias", false);
  config.qk_norm = true;
  read_qwen_windows(fields, config);
  return config;
}

ModelConfig read_gpt2(Fields& fields) {
  if (fields.get("add_cross_attention", false)) {
    refuse("config.json: add_cross_attention is not supported");
  }
  ModelConfig config;
  config.assembly = Assembly::kGpt2;
  config.positions = Positions::kLearnt;
  config.vocab_size = read_size(fields, "vocab_size", 50257);
  config.hidden_size = read_size(fields, "n_embd", 768);
  config.intermediate_size = read_size(fields, "n_inner", 4 * config.hidden_size);
  config.heads = config.kv_heads = read_size(fields, "n_head", 12);
  if (config.hidden_size % config.heads != 0) refuse("config.json: n_head must divide n_embd");
  config.head_dim = config.hidden_size / config.heads;
  config.context = read_size(fields, "n_positions", 1024);
  config.blocks.resize(read_size(fields, "n_layer", 12, kMostBlocks));
  for (double depth = 1; auto& block : config.blocks) {
    if (fields.get("scale_attn_weights", true)) block.attention_scale /= std::sqrt(config.head_dim);
    if (fields.get("scale_attn_by_inverse_layer_idx", false)) block.attention_scale /= depth++;
  }
  config.activation = read_activation(fields, "activation_function", "gelu_new");
  config.norm_epsilon = fields.get("layer_norm_epsilon", 1e-5);
  config.qkv_bias = config.output_bias = config.mlp_bias = true;
  config.tied_embeddings = fields.get("tie_word_embeddings", true);
  config.attention_dropout = read_dropout(fields, "attn_pdrop", 0.1);
  config.embedding_dropout = read_dropout(fields, "embd_pdrop", 0.1);
  config.residual_dropout = read_dropout(fields, "resid_pdrop", 0.1);
  config.peft_targets = {"c_attn"};
  return config;
}

void read_quantisation(Fields& fields, ModelConfig& config) {
  const Json settings = fields.get("quantization_config", Json::object());
  if (settings.empty()) return;
  Fields stored(settings, "config.json: quantization_config");
  if (stored.get<std::string>("quant_method", "bitsandbytes") != "bitsandbytes" ||
      !stored.get("load_in_4bit", false) ||
      stored.get<std::string>("bnb_4bit_quant_type", "fp4") != "nf4") {
    refuse("config.json: this quantization_config is not supported; Hone reads bitsandbytes' nf4");
  }
  config.stored_in_4_bits = {stored.get("bnb_4bit_use_double_quant", false)};
  for (const std::string& module :
       stored.get<std::vector<std::string>>("llm_int8_skip_modules", {}))
    config.unquantised.push_back(module);
}

}  // namespace

bool ModelConfig::quantises(const std::string& module) const {
  return std::ranges::none_of(unquantised, [&](const std::string& part) {
    return module.ends_with("." + part) || (module + ".").starts_with(part + ".");
  });
}

namespace {

const auto& architectures() {
  static const std::map<std::string, ModelConfig (*)(Fields&)> kArchitectures = {
      {"gpt2", read_gpt2},     {"llama", read_llama},      {"mistral", read_mistral},
      {"qwen2", read_qwen2},   {"qwen3", read_qwen3},      {"bart", read_bart},
      {"marian", read_marian}, {"mbart", read_mbart},      {"t5", read_t5},
      {"llava", read_llava},   {"llava_next", read_llava},
  };

  return kArchitectures;
}

}  // namespace

std::vector<std::string> model_types() {
  std::vector<std::string> types;
  for (const auto& [type, reader] : architectures()) types.push_back(type);
  return types;
}

ModelConfig parse_model_config(const Json& json) {
  Fields fields(json, "config.json");
  const auto type = fields.require<std::string>("model_type");
  refuse_original_llava(fields);
  if (!architectures().contains(type)) {
    refuse("the architecture '{}' is not supported; Hone knows {}", type,
           fmt::join(model_types(), ", "));
  }
  if (!fields.get("per_layer_config", Json()).empty())
    refuse("config.json: per_layer_config is not supported");
  if (!fields.get("is_causal", true)) refuse("config.json: is_causal must be true");
  ModelConfig config = architectures().at(type)(fields);
  config.model_type = type;
  read_quantisation(fields, config);
  return config;
}

std::optional<std::string> vocabulary_tensor(const std::string& name_in_adapter) {
  const std::string name =
      absl::StrReplaceAll(name_in_adapter, {{"base_model.model.", ""}, {".base_layer.", "."}});
  for (const char* module : {"embed_tokens", "wte", kHeadModule}) {
    if (("." + name).ends_with(fmt::format(".{}.weight", module))) return name;
  }
  return std::nullopt;
}

ModelConfig read_model_config(const std::filesystem::path& folder,
                              const std::optional<std::filesystem::path>& adapter) {
  if (!std::filesystem::exists(folder / "config.json")) refuse("the model has no config.json");
  ModelConfig config = parse_model_config(read_json(folder / "config.json"));
  if (!adapter) return config;
  const TensorFiles files(*adapter, kAdapterStem);
  for (const auto& [name, tensor] : files.tensors()) {
    if (!vocabulary_tensor(name) || tensor.shape.size() != 2 ||
        tensor.shape[0] == config.vocab_size)
      continue;
    if (config.encoder || tensor.shape[0] < 1)
      refuse(
          "the adapter has embeddings for {} tokens, and its base for {}; resize the base's, and "
          "save it",
          tensor.shape[0], config.vocab_size);
    config.vocab_size = tensor.shape[0];
  }
  return config;
}

}  // namespace hone::arch
