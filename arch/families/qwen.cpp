// Qwen2, whose query, key and value have a bias, and Qwen3, which norms its queries and keys.
#include "arch/families/llama.h"

namespace hone::arch {
namespace {

Architecture describe_qwen(Fields& config, std::optional<std::int64_t> head_dim) {
  Architecture model = describe_llama_like(config, {.vocab_size = 151936,
                                                    .intermediate_size = 22016,
                                                    .kv_heads = 32,
                                                    .head_dim = head_dim,
                                                    .context = 32768});
  model.tokenizer.default_class = "Qwen2Tokenizer";

  std::vector<Block>& blocks = model.decoder().blocks;
  const std::int64_t window =
      config.get("use_sliding_window", false) ? read_window(config, 4096) : 0;
  const auto first_sliding = config.get<std::size_t>("max_window_layers", 28);
  const auto types = config.find<std::vector<std::string>>("layer_types");
  if (types && types->size() != blocks.size())
    refuse("config.json: layer_types does not have num_hidden_layers entries");
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    const bool slides = types ? (*types)[i] == "sliding_attention" : i >= first_sliding;
    if (types && !slides && (*types)[i] != "full_attention")
      refuse("config.json: layer_types '{}' is not supported", (*types)[i]);
    if (slides) blocks[i].op<Attention>().window = window;
  }
  return model;
}

}  // namespace

Architecture describe_qwen2(Fields& config) {
  Architecture model = describe_qwen(config, {});
  Stack& decoder = model.decoder();
  for (Block& block : decoder.blocks) block.op<Attention>().qkv.has_bias = true;
  model.tokenizer.ignores_named_class = true;
  model.gguf = {.architecture = "qwen2"};
  if (decoder.blocks.front().op<Attention>().query_width() != decoder.width())
    model.gguf->obstacle = "llama.cpp runs Qwen2 only with heads that add up to hidden_size";
  return model;
}

Architecture describe_qwen3(Fields& config) {
  Architecture model = describe_qwen(config, 128);
  const bool has_bias = config.get("attention_bias", false);
  const double epsilon = model.decoder().final_norm->epsilon;
  for (Block& block : model.decoder().blocks) {
    auto& attention = block.op<Attention>();
    attention.qkv.has_bias = attention.output.has_bias = has_bias;
    attention.qk_norms = {{"self_attn.q_norm", attention.head_dim, epsilon},
                          {"self_attn.k_norm", attention.head_dim, epsilon}};
  }
  model.gguf = {.architecture = "qwen3"};
  if (has_bias) model.gguf->obstacle = "llama.cpp runs Qwen3 only without attention_bias";
  return model;
}

}  // namespace hone::arch
