#include "arch/modules.h"

#include "common/spec/data_parts.h"

namespace hone::arch {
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
    const std::string model = config.vision ? kLanguageModule : "model";
    table(model + ".embed_tokens", config.vocab_size);
    blocks(model + ".layers", 0, config.blocks.size(), [&](const std::string& path) {
      attention(path + "self_attn.", {"q_proj", "k_proj", "v_proj", "o_proj"});
      mlp(path + "mlp.", {"gate_proj", "up_proj"}, "down_proj", config.intermediate_size);
      norm(path + "input_layernorm");
      norm(path + "post_attention_layernorm");
      if (!config.qk_norm) return;
      norm(path + "self_attn.q_norm", config.head_dim);
      norm(path + "self_attn.k_norm", config.head_dim);
    });
    norm(model + ".norm");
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

void list_tower(const Vision& vision, std::vector<ModuleShape>& modules) {
  const Tower& tower = vision.tower;
  const std::int64_t width = tower.hidden_size;
  std::size_t block = 0;
  bool is_idle = false;
  const auto add = [&](const std::string& path, Role role, std::int64_t rows, std::int64_t columns,
                       bool has_bias = true, Input input = Input::kItsOwn) {
    modules.push_back({fmt::format("{}.{}", kTowerModule, path), role, rows, columns, has_bias,
                       input, block, Component::kTower, is_idle});
  };
  const auto add_mlp = [&](const std::string& path) {
    add(path + "mlp.fc1", Role::kLinear, tower.intermediate_size, width);
    add(path + "mlp.fc2", Role::kLinear, width, tower.intermediate_size);
  };
  add("embeddings.patch_embedding", Role::kOther, width, tower.patch_values(), !tower.is_clip);
  add("embeddings.position_embedding", Role::kEmbedding, tower.tokens(), width, false);
  if (tower.is_clip) {
    add("embeddings.class_embedding", Role::kOther, width, 0, false);
    add("pre_layrnorm", Role::kNorm, width, 0);
  }
  for (block = 1; std::cmp_less_equal(block, tower.blocks); ++block) {
    const std::string path = fmt::format("encoder.layers.{}.", block - 1);
    is_idle = std::cmp_greater(block, vision.used_blocks());
    for (const char letter : {'q', 'k', 'v'})
      add(fmt::format("{}self_attn.{}_proj", path, letter), Role::kLinear, width, width, true,
          letter == 'q' ? Input::kItsOwn : Input::kAsTheLast);
    add(path + "self_attn.out_proj", Role::kLinear, width, width);
    add_mlp(path);
    add(path + "layer_norm1", Role::kNorm, width, 0);
    add(path + "layer_norm2", Role::kNorm, width, 0);
  }
  block = 0;
  is_idle = true;
  add("post_layernorm", Role::kNorm, width, 0);
  if (!tower.has_pooling_head) return;
  add("head.probe", Role::kOther, width, 0, false);
  add("head.attention", Role::kOther, 3 * width, width);
  add("head.attention.out_proj", Role::kLinear, width, width);
  add("head.layernorm", Role::kNorm, width, 0);
  add_mlp("head.");
}

void list_projector(const ModelConfig& config, std::vector<ModuleShape>& modules) {
  const Vision& vision = *config.vision;
  for (int number = 1; const std::int64_t inputs : {vision.feature_width(), config.hidden_size}) {
    modules.push_back({.path = fmt::format("{}.linear_{}", kProjectorModule, number++),
                       .role = Role::kLinear,
                       .rows = config.hidden_size,
                       .columns = inputs,
                       .has_bias = vision.projector_bias,
                       .component = Component::kProjector});
  }
  if (!vision.canvases.empty())
    modules.push_back({.path = kNewlineParameter,
                       .role = Role::kOther,
                       .rows = config.hidden_size,
                       .component = Component::kProjector});
}

}  // namespace

bool is_trained_whole(const v1::JobSpec& spec, Component component) {
  if (!spec::trains(spec)) return false;
  if (component == Component::kTower) return !spec.freeze_vision_tower();
  return component == Component::kProjector || !spec.freeze_language_model();
}

std::vector<ModuleShape> modules_of(const ModelConfig& config) {
  Lister lister{config};
  if (config.assembly == Assembly::kLlama || config.assembly == Assembly::kLlava) lister.llama();
  if (config.assembly == Assembly::kGpt2) lister.gpt2();
  for (const bool decodes : {false, true}) {
    if (config.assembly == Assembly::kBart) lister.bart(decodes);
    if (config.assembly == Assembly::kT5) lister.t5(decodes);
  }
  lister.modules.push_back({kHeadModule, Role::kHead, config.vocab_size, config.hidden_size});
  if (config.vision) {
    list_tower(*config.vision, lister.modules);
    list_projector(config, lister.modules);
  }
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

}  // namespace hone::arch
