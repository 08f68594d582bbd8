// OLMo 2, which is Llama with each norm after its layer, and with norms of the queries and keys
// that span all heads. OLMo 3 adds sliding layers, whose RoPE is never scaled.
#include "arch/families/llama.h"

namespace hone::arch {
namespace {

Architecture describe_olmo(Fields& config) {
  Architecture model =
      describe_llama_like(config, {.vocab_size = 50304, .norm_epsilon = 1e-5, .pad_token = 1});
  Stack& decoder = model.decoder();
  read_attention_bias(config, decoder);
  for (Block& block : decoder.blocks) {
    auto& attention = block.op<Attention>();
    attention.qk_norms = {norm_like_last(decoder, "self_attn.q_norm", attention.query_width()),
                          norm_like_last(decoder, "self_attn.k_norm", attention.key_width())};
    for (Sublayer& sublayer : block.sublayers) sublayer.before.reset();
    block.sublayer<Attention>().after = norm_like_last(decoder, "post_attention_layernorm");
    block.sublayer<Mlp>().after = norm_like_last(decoder, "post_feedforward_layernorm");
  }
  model.tokenizer.ignores_named_class = true;
  model.gguf = {
      .architecture = "olmo2", .head = GgufRules::Head::kOwn, .scales_sliding_rope = false};
  model.gguf->require(!config.get("attention_bias", false), "without attention_bias");
  model.gguf->require(decoder.blocks.front().op<Attention>().query_width() == decoder.width(),
                      "with heads that add up to hidden_size");
  return model;
}

}  // namespace

Architecture describe_olmo2(Fields& config) { return describe_olmo(config); }

Architecture describe_olmo3(Fields& config) {
  Architecture model = describe_olmo(config);
  const std::vector<bool> slides =
      apply_windows(config, model.decoder(), read_window(config, 4096), all_but_every(4));
  apply_rope_of_layers(config, model, slides, 5e5, 5e5);
  if (std::ranges::count(slides, true) > 0) model.gguf->windows = GgufRules::Windows::kPeriodic;
  const double theta = model.decoder().blocks.front().op<Attention>().rope->theta;
  for_each_op<Attention>(model.decoder(), [&](const Attention& attention) {
    model.gguf->require(attention.rope->theta == theta, "with one rope_theta for all layers");
  });
  return model;
}

}  // namespace hone::arch
