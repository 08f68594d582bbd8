// Qwen2, whose query, key and value have a bias; Qwen3, which norms its queries and keys; and
// Qwen3-MoE.
#include "arch/families/qwen.h"

#include "arch/families/mixture.h"

namespace hone::arch {
namespace {

std::int64_t read_qwen_window(Fields& config) {
  return config.get("use_sliding_window", false) ? read_window(config, 4096) : 0;
}

LlamaDefaults qwen_defaults(std::optional<std::int64_t> head_dim) {
  return {.vocab_size = 151936,
          .intermediate_size = 22016,
          .kv_heads = 32,
          .head_dim = head_dim,
          .context = 32768};
}

Architecture describe_qwen(Fields& config, const LlamaDefaults& defaults) {
  Architecture model = describe_llama_like(config, defaults);
  model.tokenizer.default_class = "Qwen2Tokenizer";

  const auto first_sliding = config.get<std::size_t>("max_window_layers", 28);
  apply_windows(config, model.decoder(), read_qwen_window(config),
                [&](std::size_t index) { return index >= first_sliding; });
  return model;
}

}  // namespace

Architecture describe_qwen2(Fields& config) {
  return describe_qwen2_like(config, qwen_defaults({}));
}

Architecture describe_qwen3(Fields& config) {
  return describe_qwen3_like(config, qwen_defaults(128));
}

Architecture describe_qwen2_like(Fields& config, const LlamaDefaults& defaults) {
  Architecture model = describe_qwen(config, defaults);
  Stack& decoder = model.decoder();
  for (Block& block : decoder.blocks) block.op<Attention>().qkv.has_bias = true;
  model.tokenizer.ignores_named_class = true;
  model.gguf = {.architecture = "qwen2"};
  model.gguf->require(decoder.blocks.front().op<Attention>().query_width() == decoder.width(),
                      "with heads that add up to hidden_size");
  return model;
}

Architecture describe_qwen3_like(Fields& config, const LlamaDefaults& defaults) {
  Architecture model = describe_qwen(config, defaults);
  Stack& decoder = model.decoder();
  read_attention_bias(config, decoder);
  for (Block& block : decoder.blocks) add_head_norms(decoder, block.op<Attention>());
  model.gguf = {.architecture = "qwen3"};
  model.gguf->require(!config.get("attention_bias", false), "without attention_bias");
  return model;
}

Architecture describe_qwen3_moe(Fields& config) {
  Architecture model = describe_llama_like(config, {.vocab_size = 151936,
                                                    .hidden_size = 2048,
                                                    .intermediate_size = 6144,
                                                    .layers = 24,
                                                    .kv_heads = 4,
                                                    .context = 32768});
  Stack& decoder = model.decoder();
  read_attention_bias(config, decoder);
  const MixtureSizes sizes =
      read_mixture_sizes(config, {128, 8, read_size(config, "moe_intermediate_size", 768)});
  const auto dense = config.get<std::set<std::int64_t>>("mlp_only_layers", {});
  const std::int64_t period = read_size(config, "decoder_sparse_step", 1);
  for (std::int64_t index = 0; index < std::ssize(decoder.blocks); ++index) {
    Block& block = decoder.blocks[index];
    add_head_norms(decoder, block.op<Attention>());
    block.op<Attention>().window = read_qwen_window(config);
    if (dense.contains(index) || (index + 1) % period != 0) continue;
    Experts experts = experts_like(block.op<Mlp>(), sizes, "mlp.experts", "mlp.gate");
    experts.router.renormalises = config.get("norm_topk_prob", false);
    block.sublayer<Mlp>().op = experts;
  }
  model.tokenizer.default_class = "Qwen2Tokenizer";
  model.peft_targets.clear();
  model.peft_finds_experts = true;
  if (model.count_of<Experts>() > 0) model.router_aux_loss_coef = read_balancing(config);
  model.gguf = {.architecture = "qwen3moe"};
  model.gguf->require(!config.get("attention_bias", false), "without attention_bias");
  model.gguf->require(
      model.count_of<Experts>() == model.text_block_count(),
      "with experts in every layer, and so without mlp_only_layers or decoder_sparse_step");
  return model;
}

}  // namespace hone::arch
