#include "worker/export/gguf_model.h"

#include <absl/strings/str_replace.h>

#include <map>

#include "worker/export/gguf_vocabulary.h"

namespace hone::exports {
namespace {

using at::Tensor;
using Type = GgufFile::Type;

std::string architecture_of(const arch::ModelConfig& config) {
  if (config.assembly != arch::Assembly::kLlama)
    refuse(
        "GGUF is for the Llama, Mistral and Qwen families, and this model is {}; export it as "
        "merged",
        config.model_type);
  if (config.activation != arch::Activation::kSilu)
    refuse("llama.cpp runs this family only with the activation silu");
  if (config.model_type == "qwen3" && config.qkv_bias)
    refuse("llama.cpp runs Qwen3 only without attention_bias");
  if (config.model_type == "qwen2" && config.query_width() != config.hidden_size)
    refuse("llama.cpp runs Qwen2 only with heads that add up to hidden_size");
  return config.model_type == "mistral" ? "llama" : config.model_type;
}

// llama.cpp has no window for these families, so it is given no more positions than the window
// spans.
std::int64_t context_of(const arch::ModelConfig& config, Reporter& reporter) {
  std::int64_t context = config.context;
  for (const arch::ModelConfig::Block& block : config.blocks) {
    if (block.window > 0) context = std::min(context, block.window);
  }
  if (context < config.context)
    reporter.warn(
        "llama.cpp has no sliding window for this family, so the file's context is {} tokens",
        context);
  return context;
}

void describe_rope(const arch::ModelConfig& config, const std::string& prefix, GgufFile& file) {
  const arch::Rope& rope = *config.rope;
  const std::string type = rope.scaling["rope_type"];
  file.set_count(prefix + "rope.dimension_count", config.head_dim);
  file.set_number(prefix + "rope.freq_base", rope.theta);
  if (type == "default") return;
  if (type == "llama3") {
    if (prefix != "llama.") refuse("llama.cpp has the rope_type llama3 only for Llama and Mistral");
    const Tensor plain =
        at::pow(rope.theta, at::arange(0, config.head_dim, 2, at::kDouble) / -config.head_dim);
    file.add_tensor("rope_freqs.weight", {config.head_dim / 2}, Type::kF32,
                    [divisors = plain / at::tensor(rope.frequencies)] { return divisors; });
    return;
  }
  Fields options(rope.scaling, "config.json: rope");
  const double original = options.require<double>("original_max_position_embeddings");
  const bool is_usual = options.get("beta_fast", 32.0) == 32 &&
                        options.get("beta_slow", 1.0) == 1 && options.get("truncate", true) &&
                        !options.find<double>("attention_factor") &&
                        !options.find<double>("mscale");
  if (!is_usual) refuse("of yarn's settings, GGUF takes only the factor and the original context");
  file.set_text(prefix + "rope.scaling.type", type);
  file.set_number(prefix + "rope.scaling.factor",
                  options.get("factor", static_cast<double>(config.context) / original));
  if (type == "yarn")
    file.set_count(prefix + "rope.scaling.original_context_length",
                   static_cast<std::int64_t>(original));
}

void describe_shape(const arch::ModelConfig& config, const std::string& prefix, GgufFile& file,
                    Reporter& reporter) {
  for (const auto& [key, count] : std::initializer_list<std::pair<const char*, std::int64_t>>{
           {"context_length", context_of(config, reporter)},
           {"vocab_size", config.vocab_size},
           {"block_count", config.block_count()},
           {"embedding_length", config.hidden_size},
           {"feed_forward_length", config.intermediate_size},
           {"attention.head_count", config.heads},
           {"attention.head_count_kv", config.kv_heads},
           {"attention.key_length", config.head_dim},
           {"attention.value_length", config.head_dim}}) {
    file.set_count(prefix + key, count);
  }
  file.set_number(prefix + "attention.layer_norm_rms_epsilon", config.norm_epsilon);
  describe_rope(config, prefix, file);
}

std::string name_in_gguf(const std::string& name) {
  return absl::StrReplaceAll(name, {{"model.embed_tokens", "token_embd"},
                                    {"model.norm", "output_norm"},
                                    {"lm_head", "output"},
                                    {"model.layers", "blk"},
                                    {"input_layernorm", "attn_norm"},
                                    {"post_attention_layernorm", "ffn_norm"},
                                    {"self_attn.o_proj", "attn_output"},
                                    {"self_attn.", "attn_"},
                                    {"mlp.", "ffn_"},
                                    {"_proj", ""}});
}

// transformers turns a head's first half against its second, and llama.cpp's Llama turns
// neighbours.
Tensor with_halves_interleaved(const Tensor& rows, std::int64_t head_dim) {
  return rows.unflatten(0, {-1, 2, head_dim / 2}).transpose(1, 2).flatten(0, 2);
}

}  // namespace

void write_gguf(const MergedWeights& weights, const fs::path& text, const std::string& type,
                const fs::path& path, Reporter& reporter) {
  // With llama.cpp's number for a file that is mostly of that type.
  static const std::map<std::string, std::pair<Type, int>> kTypes = {{"f32", {Type::kF32, 0}},
                                                                     {"f16", {Type::kF16, 1}},
                                                                     {"q8_0", {Type::kQ8, 7}},
                                                                     {"bf16", {Type::kBf16, 32}}};
  const arch::ModelConfig& config = weights.model_plan().model->config();
  const std::string architecture = architecture_of(config);
  GgufFile file;
  file.set_text("general.architecture", architecture);
  file.set_count("general.file_type", kTypes.at(type).second);
  file.set_count("general.quantization_version", 2);
  describe_shape(config, architecture + ".", file, reporter);
  describe_vocabulary(text, config, file, reporter);

  std::int64_t unsuited = 0;
  for (const MergedWeights::Entry& entry : weights.entries()) {
    Type stored = entry.shape.size() == 1 ? Type::kF32 : kTypes.at(type).first;
    if (stored == Type::kQ8 && entry.shape.back() % GgufFile::kQ8Block != 0) {
      stored = Type::kF16;
      ++unsuited;
    }
    const std::string name = name_in_gguf(entry.name);
    const bool turns = architecture == "llama" && (name.find("attn_q.") != std::string::npos ||
                                                   name.find("attn_k.") != std::string::npos);
    file.add_tensor(name, entry.shape, stored, [&, turns] {
      return turns ? with_halves_interleaved(weights.read(entry), config.head_dim)
                   : weights.read(entry);
    });
  }
  if (unsuited > 0)
    reporter.warn("{} matrices stay in f16, as q8_0 needs widths that 32 divides", unsuited);
  file.write(path);
}

}  // namespace hone::exports
