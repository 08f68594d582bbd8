// Gemma 2, which caps its scores and its logits, and Gemma 3, which norms its queries and keys
// instead, and whose sliding layers have a RoPE of their own.
#include "arch/families/gemma.h"

#include <cmath>

#include "arch/families/gemma_vision.h"
#include "arch/families/multimodal.h"

namespace hone::arch {
namespace {

Architecture describe_gemma2_like(Fields& config, std::int64_t vocab_size, std::int64_t context) {
  refuse_unless(config, "use_bidirectional_attention", false);
  Architecture model = describe_gemma_like(config, {vocab_size, 26, context, true});
  for (Block& block : model.decoder().blocks)
    block.op<Attention>().scale = 1 / std::sqrt(read_factor(config, "query_pre_attn_scalar", 256));
  model.tokenizer.default_class = "GemmaTokenizer";
  return model;
}

// llama.cpp reads no scale for the scores. It knows the one model that has another by its depth.
GgufRules gemma_gguf(Fields& config, Stack& decoder, const char* architecture,
                     std::size_t blocks_of_27b) {
  const auto& attention = decoder.blocks.front().op<Attention>();
  const std::int64_t scalar = decoder.blocks.size() == blocks_of_27b
                                  ? decoder.width() / attention.heads
                                  : attention.head_dim;
  GgufRules rules{
      .architecture = architecture, .activation = Activation::kGeluTanh, .rope_types = {"linear"}};
  rules.require(config.get("query_pre_attn_scalar", 256.0) == static_cast<double>(scalar),
                fmt::format("with a query_pre_attn_scalar of {}, at these sizes", scalar));
  rules.require(!attention.qkv.has_bias, "without attention_bias");
  return rules;
}

}  // namespace

Architecture describe_gemma_like(Fields& config, const GemmaDefaults& defaults) {
  Architecture model = describe_llama_like(config, {.vocab_size = defaults.vocab_size,
                                                    .hidden_size = 2304,
                                                    .intermediate_size = 9216,
                                                    .layers = defaults.layers,
                                                    .heads = 8,
                                                    .kv_heads = 4,
                                                    .head_dim = 256,
                                                    .context = defaults.context,
                                                    .pad_token = 0,
                                                    .ties_embeddings = true,
                                                    .activation_key = "hidden_activation",
                                                    .activation = "gelu_pytorch_tanh"});
  Stack& decoder = model.decoder();
  decoder.text_input().scale = std::sqrt(decoder.width());
  decoder.text_input().rounds_scale = true;
  if (defaults.centres_norms) centre_norms_on_zero(decoder);
  read_attention_bias(config, decoder);
  for (Block& block : decoder.blocks) {
    block.sublayer<Attention>().after = norm_like_last(decoder, "post_attention_layernorm");
    block.sublayer<Mlp>().before = norm_like_last(decoder, "pre_feedforward_layernorm");
    block.sublayer<Mlp>().after = norm_like_last(decoder, "post_feedforward_layernorm");
  }
  model.head.soft_cap = read_soft_cap(config, "final_logit_softcapping", 0);
  return model;
}

Architecture describe_gemma2(Fields& config) {
  Architecture model = describe_gemma2_like(config, 256000, 8192);
  apply_windows(config, model.decoder(), read_window(config, 4096), all_but_every(2));
  for (Block& block : model.decoder().blocks)
    block.op<Attention>().soft_cap = read_soft_cap(config, "attn_logit_softcapping", 50);
  model.head.soft_cap = read_soft_cap(config, "final_logit_softcapping", 30);
  model.gguf = gemma_gguf(config, model.decoder(), "gemma2", 46);
  model.gguf->head = GgufRules::Head::kTied;
  model.gguf->windows = GgufRules::Windows::kPeriodic;
  model.gguf->require(
      model.head.soft_cap > 0 && model.decoder().blocks.front().op<Attention>().soft_cap > 0,
      "with attn_logit_softcapping and final_logit_softcapping");
  return model;
}

Architecture describe_gemma3_text(Fields& config) {
  // transformers reads it, but never applies it.
  refuse_unless(config, "attn_logit_softcapping", nullptr);
  Architecture model = describe_gemma2_like(config, 262208, 131072);
  Stack& decoder = model.decoder();
  const std::vector<bool> slides =
      apply_windows(config, decoder, read_window(config, 4096),
                    all_but_every(read_size(config, "sliding_window_pattern", 6)));
  apply_rope_of_layers(config, model, slides, 1e6, config.get("rope_local_base_freq", 1e4));
  for (Block& block : decoder.blocks) add_head_norms(decoder, block.op<Attention>());
  model.overflows_fp16 = true;
  model.gguf = gemma_gguf(config, decoder, "gemma3", 62);
  model.gguf->scales_sliding_rope = false;
  if (std::ranges::count(slides, true) > 0) model.gguf->windows = GgufRules::Windows::kPeriodic;
  return model;
}

Architecture describe_gemma3(Fields& config) {
  Architecture model =
      describe_text_of(config, {.text_type = "gemma3_text",
                                .ties_embeddings = true,
                                .towers = {"model.vision_tower", "model.multi_modal_projector"},
                                .has_llava_names = true});
  // The same holds of this, beside a tower.
  if (model.head.soft_cap > 0)
    refuse("config.json: final_logit_softcapping is not supported for gemma3");
  add_gemma3_tower(config, model);
  return model;
}

}  // namespace hone::arch
