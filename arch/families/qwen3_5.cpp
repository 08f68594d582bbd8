// Qwen3.5 and Qwen3.5-MoE. Three blocks of four have a gated delta net, and the fourth has
// attention with a gate on its output.
#include "arch/families/mixture.h"
#include "arch/families/multimodal.h"
#include "arch/families/qwen.h"

namespace hone::arch {
namespace {

DeltaNet read_delta_net(Fields& config, const Stack& decoder) {
  const std::int64_t key_heads = read_size(config, "linear_num_key_heads", 16, 1024);
  const std::int64_t value_heads = read_size(config, "linear_num_value_heads", 32, 1024);
  const std::int64_t key_dim = read_size(config, "linear_key_head_dim", 128, 4096);
  const std::int64_t value_dim = read_size(config, "linear_value_head_dim", 128, 4096);
  if (value_heads % key_heads != 0)
    refuse("config.json: linear_num_key_heads must divide linear_num_value_heads");
  const std::int64_t values = value_heads * value_dim;
  const std::int64_t channels = 2 * key_heads * key_dim + values;
  return {.input = Linear{{{"linear_attn.in_proj_qkv", channels},
                           {"linear_attn.in_proj_z", values},
                           {"linear_attn.in_proj_b", value_heads},
                           {"linear_attn.in_proj_a", value_heads}},
                          decoder.width()},
          .convolution = Linear{{{"linear_attn.conv1d", channels}},
                                read_size(config, "linear_conv_kernel_dim", 4, 64)},
          .a_log = BareTensor{"linear_attn.A_log", {value_heads}},
          .dt_bias = BareTensor{"linear_attn.dt_bias", {value_heads}},
          .norm = Norm{"linear_attn.norm", value_dim, decoder.final_norm->epsilon},
          .output = Linear{{{"linear_attn.out_proj", decoder.width()}}, values},
          .key_heads = key_heads,
          .value_heads = value_heads,
          .key_dim = key_dim,
          .value_dim = value_dim};
}

// Its RoPE has three axes for images. A text's positions are the same on each, so it is the usual
// one.
Architecture describe_hybrid(Fields& config, LlamaDefaults defaults, const char* in_gguf) {
  refuse_unless(config, "hidden_act", "silu");
  refuse_unless(config, "attn_output_gate", true);
  defaults.vocab_size = 248320;
  defaults.heads = 16;
  defaults.head_dim = 256;
  defaults.context = 32768;
  defaults.rope.partial_factor = 0.25;
  Architecture model = describe_llama_like(config, defaults);
  Stack& decoder = model.decoder();
  // A sequence that passes its original context would have to start again, without its state.
  if (!decoder.blocks.front().op<Attention>().rope->long_frequencies.empty())
    refuse("config.json: rope_type 'longrope' is not supported for this family");
  centre_norms_on_zero(decoder);
  read_attention_bias(config, decoder);
  // The norm after the delta rule magnifies the gradient of a head that gives nearly nothing.
  model.overflows_fp16 = true;

  // llama.cpp deals the pairs out to the axes in turn, and a text has no positions on its fourth.
  const std::int64_t pairs = decoder.blocks.front().op<Attention>().rope->rotated_width() / 2;
  model.gguf = {.architecture = in_gguf, .renames = {{"ffn_norm", "post_attention_norm"}}};
  model.gguf->settings["rope.dimension_sections"] = {(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3,
                                                     0};
  model.gguf->require(!config.get("attention_bias", false), "without attention_bias");

  const DeltaNet delta_net = read_delta_net(config, decoder);
  const std::vector<bool> is_recurrent =
      read_layer_types(config, decoder, "linear_attention",
                       all_but_every(read_size(config, "full_attention_interval", 4)));
  for (std::size_t index = 0; Block & block : decoder.blocks) {
    auto& attention = block.op<Attention>();
    add_head_norms(decoder, attention);
    attention.has_gate = true;
    attention.qkv.parts.front().outputs *= 2;
    if (is_recurrent[index++]) block.sublayer<Attention>().op = delta_net;
  }
  model.gguf->require(model.count_of<DeltaNet>() > 0, "with linear_attention in some layers");
  // These blocks guess further tokens for engines that decode by speculation.
  model.files.carried = {"mtp."};
  // PEFT has no default for this family. These reach the queries and values of every block.
  model.peft_targets = {"q_proj", "v_proj", "in_proj_qkv"};
  return model;
}

Architecture describe_with_qwen_tower(Fields& config, const char* text_type) {
  Architecture model = describe_text_of(
      config, {.text_type = text_type, .ties_embeddings = false, .towers = {"model.visual"}});
  add_qwen3_tower(config, model, {11, 11, 10}, std::nullopt);
  model.tokenizer.default_class = "Qwen3_5Tokenizer";
  return model;
}

}  // namespace

Architecture describe_qwen3_5_text(Fields& config) {
  Architecture model =
      describe_hybrid(config, {.intermediate_size = 12288, .kv_heads = 4}, "qwen35");
  model.tokenizer.default_class = "Qwen3_5Tokenizer";
  return model;
}

Architecture describe_qwen3_5_moe_text(Fields& config) {
  Architecture model =
      describe_hybrid(config, {.hidden_size = 2048, .layers = 40, .kv_heads = 2}, "qwen35moe");
  const std::int64_t width = model.decoder().width();
  const SharedExpert shared{
      .mlp =
          gated_mlp("mlp.shared_expert", width,
                    read_size(config, "shared_expert_intermediate_size", 512), Activation::kSilu),
      .gate = Linear{{{"mlp.shared_expert_gate", 1}}, width}};
  Experts experts = experts_like(
      shared.mlp,
      read_mixture_sizes(config, {256, 8, read_size(config, "moe_intermediate_size", 512)}),
      "mlp.experts", "mlp.gate");
  experts.shared = shared;
  for (Block& block : model.decoder().blocks) block.sublayer<Mlp>().op = experts;
  model.peft_targets.clear();
  model.router_aux_loss_coef = read_balancing(config);
  return model;
}

Architecture describe_qwen3_5(Fields& config) {
  return describe_with_qwen_tower(config, "qwen3_5_text");
}

Architecture describe_qwen3_5_moe(Fields& config) {
  return describe_with_qwen_tower(config, "qwen3_5_moe_text");
}

}  // namespace hone::arch
