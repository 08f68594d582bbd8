// gpt-oss: attention with sinks, of which every other layer slides, and experts with biases and a
// gate that is cut off.
#include "arch/families/mixture.h"

namespace hone::arch {

Architecture describe_gpt_oss(Fields& config) {
  refuse_unless(config, "swiglu_limit", 7);
  const Json yarn = {{"rope_type", "yarn"},
                     {"factor", 32},
                     {"truncate", false},
                     {"original_max_position_embeddings", 4096}};
  Architecture model = describe_llama_like(config, {.vocab_size = 201088,
                                                    .hidden_size = 2880,
                                                    .intermediate_size = 2880,
                                                    .layers = 36,
                                                    .heads = 64,
                                                    .kv_heads = 8,
                                                    .head_dim = 64,
                                                    .context = 131072,
                                                    .norm_epsilon = 1e-5,
                                                    .rope = RopeDialect{150'000, yarn}});
  Stack& decoder = model.decoder();
  read_attention_bias(config, decoder, true);
  apply_windows(config, decoder, read_window(config, 128), all_but_every(2));

  const Mlp& mlp = decoder.blocks.front().op<Mlp>();
  Experts experts = experts_like(mlp, read_mixture_sizes(config, {128, 4, mlp.down.inputs}),
                                 "mlp.experts", "mlp.router");
  experts.router.logits.has_bias = true;
  experts.clamps = true;
  const auto with_bias = [](StackedLinear& stack) {
    stack.transposed = true;
    stack.pieces.clear();
    return BareTensor{stack.path + "_bias", {stack.experts, stack.outputs}};
  };
  experts.gate_up_bias = with_bias(experts.gate_up);
  experts.down_bias = with_bias(experts.down);
  for (Block& block : decoder.blocks) {
    auto& attention = block.op<Attention>();
    attention.sinks = {"self_attn.sinks", {attention.heads}};
    block.sublayer<Mlp>().op = experts;
  }
  model.peft_targets.clear();
  model.router_aux_loss_coef = read_balancing(config);
  model.overflows_fp16 = true;
  model.gguf = {.architecture = "gpt-oss",
                .activation = experts.activation,
                .head = GgufRules::Head::kOwn,
                .windows = GgufRules::Windows::kPeriodic,
                .takes_untruncated_yarn = true,
                .renames = {{"ffn_norm", "post_attention_norm"}}};
  model.gguf->require(config.get("attention_bias", true), "with attention_bias");
  return model;
}

}  // namespace hone::arch
