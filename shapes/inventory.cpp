#include "shapes/inventory.h"

namespace hone::shapes {
namespace {

using Role = ModuleShape::Role;
using Input = ModuleShape::Input;
using Names = std::vector<std::string>;

struct Lister {
  const ModelConfig& config;
  std::vector<ModuleShape> modules;
  std::size_t block = 0;

  void table(const std::string& path, std::int64_t rows, std::int64_t columns = 0) {
    modules.push_back({path, Role::kEmbedding, rows, columns > 0 ? columns : config.hidden_size});
  }

  void norm(const std::string& path, std::int64_t width = 0) {
    modules.push_back({path, Role::kNorm, width > 0 ? width : config.hidden_size, 0,
                       config.has_layer_norms(), Input::kItsOwn, block});
  }

  void linear(const std::string& path, std::int64_t rows, std::int64_t columns, bool bias,
              Input input = Input::kItsOwn) {
    modules.push_back({path, Role::kLinear, rows, columns, bias, input, block});
  }

  // The names are those of the query, the key, the value and the output.
  void attention(const std::string& path, const Names& names, bool crosses = false) {
    const Input keys = crosses ? Input::kEncoderOutput : Input::kAsTheLast;
    linear(path + names[0], config.query_width(), config.hidden_size, config.qkv_bias);
    linear(path + names[1], config.key_width(), config.hidden_size, config.qkv_bias, keys);
    linear(path + names[2], config.key_width(), config.hidden_size, config.qkv_bias, keys);
    linear(path + names[3], config.hidden_size, config.query_width(), config.output_bias);
  }

  void mlp(const std::string& path, const Names& ups, const std::string& down, std::int64_t width) {
    for (Input input = Input::kItsOwn; const std::string& up : ups)
      linear(path + up, width, config.hidden_size, config.mlp_bias,
             std::exchange(input, Input::kAsTheLast));
    linear(path + down, config.hidden_size, width, config.mlp_bias);
  }

  template <class List>
  void blocks(const std::string& path, std::size_t first, std::size_t count, const List& list) {
    for (std::size_t index = 0; index < count; ++index) {
      block = first + index + 1;
      list(fmt::format("{}.{}.", path, index));
    }
    block = 0;
  }

  void llama() {
    table("model.embed_tokens", config.vocab_size);
    blocks("model.layers", 0, config.blocks.size(), [&](const std::string& path) {
      attention(path + "self_attn.", {"q_proj", "k_proj", "v_proj", "o_proj"});
      mlp(path + "mlp.", {"gate_proj", "up_proj"}, "down_proj", config.intermediate_size);
      norm(path + "input_layernorm");
      norm(path + "post_attention_layernorm");
      if (!config.qk_norm) return;
      norm(path + "self_attn.q_norm", config.head_dim);
      norm(path + "self_attn.k_norm", config.head_dim);
    });
    norm("model.norm");
  }

  void gpt2() {
    table("transformer.wte", config.vocab_size);
    table("transformer.wpe", config.context);
    blocks("transformer.h", 0, config.blocks.size(), [&](const std::string& path) {
      linear(path + "attn.c_attn", 3 * config.hidden_size, config.hidden_size, true);
      linear(path + "attn.c_proj", config.hidden_size, config.hidden_size, true);
      mlp(path + "mlp.", {"c_fc"}, "c_proj", config.intermediate_size);
      norm(path + "ln_1");
      norm(path + "ln_2");
    });
    norm("transformer.ln_f");
  }

  void bart(bool decodes) {
    const ModelConfig::Encoder& encoder = *config.encoder;
    const std::string stack = decodes ? "model.decoder." : "model.encoder.";
    const Names projections = {"q_proj", "k_proj", "v_proj", "out_proj"};
    if (!encoder.shares_embeddings) {
      table(stack + "embed_tokens", decodes ? config.vocab_size : encoder.vocab_size);
    } else if (!decodes) {
      table("model.shared", config.vocab_size);
    }
    if (config.positions == Positions::kLearnt) {
      table(stack + "embed_positions", config.context + 2);
      norm(stack + "layernorm_embedding");
    }
    blocks(stack + "layers", decodes ? encoder.blocks : 0,
           decodes ? config.blocks.size() : encoder.blocks, [&](const std::string& path) {
             attention(path + "self_attn.", projections);
             mlp(path, {"fc1"}, "fc2",
                 decodes ? config.intermediate_size : encoder.intermediate_size);
             norm(path + "self_attn_layer_norm");
             norm(path + "final_layer_norm");
             if (!decodes) return;
             attention(path + "encoder_attn.", projections, true);
             norm(path + "encoder_attn_layer_norm");
           });
    if (!config.norms_after) norm(stack + "layer_norm");
  }

  void t5(bool decodes) {
    const std::string stack = decodes ? "decoder." : "encoder.";
    const std::size_t encoder_blocks = config.encoder->blocks;
    if (!decodes) table("shared", config.vocab_size);
    table(stack + "block.0.layer.0.SelfAttention.relative_attention_bias", config.buckets,
          config.heads);
    blocks(stack + "block", decodes ? encoder_blocks : 0,
           decodes ? config.blocks.size() : encoder_blocks, [&](const std::string& path) {
             const std::string last = path + (decodes ? "layer.2." : "layer.1.");
             attention(path + "layer.0.SelfAttention.", {"q", "k", "v", "o"});
             mlp(last + "DenseReluDense.", config.gated_mlp ? Names{"wi_0", "wi_1"} : Names{"wi"},
                 "wo", config.intermediate_size);
             norm(path + "layer.0.layer_norm");
             norm(last + "layer_norm");
             if (!decodes) return;
             attention(path + "layer.1.EncDecAttention.", {"q", "k", "v", "o"}, true);
             norm(path + "layer.1.layer_norm");
           });
    norm(stack + "final_layer_norm");
  }
};

}  // namespace

std::vector<ModuleShape> modules_of(const ModelConfig& config) {
  Lister lister{config};
  if (config.assembly == Assembly::kLlama) lister.llama();
  if (config.assembly == Assembly::kGpt2) lister.gpt2();
  for (const bool decodes : {false, true}) {
    if (config.assembly == Assembly::kBart) lister.bart(decodes);
    if (config.assembly == Assembly::kT5) lister.t5(decodes);
  }
  lister.modules.push_back({kHeadModule, Role::kHead, config.vocab_size, config.hidden_size});
  return lister.modules;
}

std::int64_t parameter_count(const ModelConfig& config) {
  std::int64_t count = 0;
  for (const ModuleShape& module : modules_of(config)) {
    if (module.role == Role::kHead && config.tied_embeddings) continue;
    count += module.rows * (std::max<std::int64_t>(module.columns, 1) + (module.has_bias ? 1 : 0));
  }
  return count;
}

}  // namespace hone::shapes
