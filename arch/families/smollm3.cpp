// SmolLM3. It is Llama, but every fourth layer has no positions.
#include "arch/families/llama.h"

namespace hone::arch {

Architecture describe_smollm3(Fields& config) {
  Architecture model = describe_llama_like(config, {.vocab_size = 128256,
                                                    .hidden_size = 2048,
                                                    .layers = 36,
                                                    .heads = 16,
                                                    .kv_heads = 4,
                                                    .context = 32768,
                                                    .pad_token = 128004,
                                                    .rope = RopeDialect{.theta = 2e6},
                                                    .ties_embeddings = true});
  Stack& decoder = model.decoder();
  read_attention_bias(config, decoder);
  read_mlp_bias(config, decoder);

  // Against its name, it has 1 for a layer with RoPE.
  const auto listed = config.find<std::vector<int>>("no_rope_layers");
  if (listed && listed->size() < decoder.blocks.size())
    refuse("config.json: no_rope_layers does not have num_hidden_layers entries");
  const auto usual = all_but_every(read_size(config, "no_rope_layer_interval", 4));
  const auto lacks_rope = [&](std::size_t index) {
    return listed ? (*listed)[index] == 0 : !usual(index);
  };
  for (std::size_t index = 0; index < decoder.blocks.size(); ++index) {
    if (lacks_rope(index)) decoder.blocks[index].op<Attention>().rope.reset();
  }
  apply_windows(config, decoder,
                config.get("use_sliding_window", false) ? read_window(config, 0) : 0, lacks_rope);

  model.gguf = {.architecture = "smollm3", .turns_neighbours = true};
  model.gguf->require(!config.get("attention_bias", false), "without attention_bias");
  model.gguf->require(!config.get("mlp_bias", false), "without mlp_bias");
  for (std::size_t index = 0; index < decoder.blocks.size(); ++index)
    model.gguf->require(lacks_rope(index) != all_but_every(4)(index),
                        "with no_rope_layers that leave out every fourth");
  return model;
}

}  // namespace hone::arch
