// Mistral, which is Llama with a sliding window, and its relatives: Ministral, whose layers choose
// whether to slide; Ministral 3, whose queries grow with their position; and Mixtral, with experts.
#include "arch/families/mixture.h"
#include "arch/families/multimodal.h"

namespace hone::arch {
namespace {

LlamaDefaults mistral_defaults() {
  return {.intermediate_size = 14336, .kv_heads = 8, .context = 131072};
}

Architecture describe_mistral_like(Fields& config, const LlamaDefaults& defaults,
                                   std::int64_t window) {
  Architecture model = describe_llama_like(config, defaults);
  for (Block& block : model.decoder().blocks)
    block.op<Attention>().window = read_window(config, window);
  model.tokenizer.ignores_named_class = true;
  model.gguf = llama_gguf();
  return model;
}

}  // namespace

Architecture describe_mistral(Fields& config) {
  // So transformers takes it.
  if (config.mentions("layer_types")) return describe_ministral(config);
  return describe_mistral_like(config, mistral_defaults(), 4096);
}

Architecture describe_ministral(Fields& config) {
  Architecture model = describe_mistral_like(config, mistral_defaults(), 0);
  apply_windows(config, model.decoder(), read_window(config, 4096),
                [](std::size_t /*index*/) { return true; });
  return model;
}

Architecture describe_ministral3(Fields& config) {
  const Json yarn = {{"rope_type", "yarn"},
                     {"rope_theta", 1e6},
                     {"factor", 16},
                     {"original_max_position_embeddings", 16384},
                     {"mscale", 1},
                     {"mscale_all_dim", 1},
                     {"llama_4_scaling_beta", 0.1}};
  Architecture model = describe_mistral_like(config,
                                             {.vocab_size = 131072,
                                              .intermediate_size = 14336,
                                              .layers = 34,
                                              .kv_heads = 8,
                                              .head_dim = 128,
                                              .context = 262144,
                                              .norm_epsilon = 1e-5,
                                              .pad_token = 11,
                                              .rope = RopeDialect{.parameters = yarn}},
                                             0);
  const auto rope = std::make_shared<Rope>(*model.decoder().blocks.front().op<Attention>().rope);
  rope->query_growth = Fields(rope->scaling, "config.json: rope").get("llama_4_scaling_beta", 0.0);
  for (Block& block : model.decoder().blocks) block.op<Attention>().rope = rope;
  model.gguf->architecture = "mistral3";
  return model;
}

Architecture describe_mistral3(Fields& config) {
  return describe_text_of(config, {.text_type = "mistral",
                                   .ties_embeddings = true,
                                   .towers = {"model.vision_tower", "model.multi_modal_projector"},
                                   .has_llava_names = true});
}

Architecture describe_mixtral(Fields& config) {
  refuse_unless(config, "router_jitter_noise", 0);
  LlamaDefaults defaults = mistral_defaults();
  defaults.norm_epsilon = 1e-5;
  defaults.rope.theta = 1e6;
  Architecture model = describe_mistral_like(config, defaults, 0);
  for (Block& block : model.decoder().blocks) {
    const Mlp& mlp = block.op<Mlp>();
    Experts experts = experts_like(mlp, read_mixture_sizes(config, {8, 2, mlp.down.inputs}),
                                   "mlp.experts", "mlp.gate");
    experts.gate_up.pieces = {"w1", "w3"};
    experts.down.pieces = {"w2"};
    block.sublayer<Mlp>().op = experts;
  }
  model.files.renames = {{".block_sparse_moe.", ".mlp."}};
  model.peft_finds_experts = true;
  model.router_aux_loss_coef = read_balancing(config);
  return model;
}

}  // namespace hone::arch
