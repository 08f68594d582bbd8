// Granite 3, which is Llama with four multipliers, and the dense models of Granite 4.0. Those have
// the config of the hybrids, and one module for the gate and its neighbour.
#include "arch/families/llama.h"

namespace hone::arch {
namespace {

Architecture describe_granite_like(Fields& config) {
  Architecture model = describe_llama_like(config, {});
  Stack& decoder = model.decoder();
  read_attention_bias(config, decoder);
  decoder.text_input().scale = read_factor(config, "embedding_multiplier", 1);
  for (Block& block : decoder.blocks) {
    block.op<Attention>().scale = read_factor(config, "attention_multiplier", 1);
    for (Sublayer& sublayer : block.sublayers)
      sublayer.scale = read_factor(config, "residual_multiplier", 1);
  }
  model.head.input_scale = 1 / read_factor(config, "logits_scaling", 1);
  model.tokenizer.ignores_named_class = true;
  model.gguf = llama_gguf();
  model.gguf->architecture = "granite";
  const Sublayer& attention = decoder.blocks.front().sublayer<Attention>();
  model.gguf->settings = {{"embedding_scale", decoder.text_input().scale},
                          {"attention.scale", std::get<Attention>(attention.op).scale},
                          {"residual_scale", attention.scale},
                          {"logit_scale", 1 / model.head.input_scale}};
  return model;
}

}  // namespace

Architecture describe_granite(Fields& config) {
  Architecture model = describe_granite_like(config);
  read_mlp_bias(config, model.decoder());
  return model;
}

Architecture describe_granitemoehybrid(Fields& config) {
  const auto types = config.get(
      "layer_types", config.get<std::vector<std::string>>("layers_block_type", {"mamba"}));
  if (!std::ranges::all_of(
          types, [](const auto& type) { return type == "attention" || type == "full_attention"; }))
    refuse(
        "config.json: layer_types has Mamba layers, which are not supported; Hone has the Granite "
        "4.0 models without `-h-` in their names");
  if (config.get("num_local_experts", 8) != 0)
    refuse("config.json: num_local_experts must be 0, as Granite's experts are not supported");

  Architecture model = describe_granite_like(config);
  const std::int64_t width = model.decoder().width();
  const std::int64_t wide = read_size(config, "shared_intermediate_size", 1024);
  const bool has_rope = config.get<std::string>("position_embedding_type", "") == "rope";
  for (Block& block : model.decoder().blocks) {
    auto& mlp = block.op<Mlp>();
    mlp.up = {{{"shared_mlp.input_linear", 2 * wide}}, width};
    mlp.down = {{{"shared_mlp.output_linear", width}}, wide};
    if (!has_rope) block.op<Attention>().rope.reset();
  }
  // For this family, that is llama.cpp's switch of RoPE.
  model.gguf->settings["rope.scaling.finetuned"] = has_rope;
  return model;
}

}  // namespace hone::arch
