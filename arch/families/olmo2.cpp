// OLMo 2. It is Llama with each norm after its layer, and with norms of the queries and keys that
// span all heads.
#include "arch/families/llama.h"

namespace hone::arch {

Architecture describe_olmo2(Fields& config) {
  Architecture model =
      describe_llama_like(config, {.vocab_size = 50304, .norm_epsilon = 1e-5, .pad_token = 1});
  const std::int64_t width = model.decoder().width();
  const double epsilon = model.decoder().final_norm->epsilon;
  const bool has_bias = config.get("attention_bias", false);
  for (Block& block : model.decoder().blocks) {
    auto& attention = block.op<Attention>();
    attention.qkv.has_bias = attention.output.has_bias = has_bias;
    attention.qk_norms = {{"self_attn.q_norm", attention.query_width(), epsilon},
                          {"self_attn.k_norm", attention.key_width(), epsilon}};
    for (Sublayer& sublayer : block.sublayers) sublayer.before.reset();
    block.sublayer<Attention>().after = {"post_attention_layernorm", width, epsilon};
    block.sublayer<Mlp>().after = {"post_feedforward_layernorm", width, epsilon};
  }
  model.tokenizer.ignores_named_class = true;
  model.gguf = {.architecture = "olmo2"};
  if (has_bias) model.gguf->obstacle = "llama.cpp runs OLMo 2 only without attention_bias";
  if (model.decoder().blocks.front().op<Attention>().query_width() != width)
    model.gguf->obstacle = "llama.cpp runs OLMo 2 only with heads that add up to hidden_size";
  return model;
}

}  // namespace hone::arch
