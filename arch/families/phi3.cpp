// Phi-3, and Phi-3.5 and Phi-4, which have its config. It is Llama with one module for the queries,
// keys and values, one for the gate and its neighbour, and RoPE that may be partial or `longrope`.
#include "arch/families/llama.h"

namespace hone::arch {

Architecture describe_phi3(Fields& config) {
  const RopeDialect rope{.partial_factor = 1,
                         .type_aliases = {{"su", "longrope"}, {"yarn", "longrope"}},
                         .original_context = 4096};
  Architecture model = describe_llama_like(config, {.vocab_size = 32064,
                                                    .hidden_size = 3072,
                                                    .intermediate_size = 8192,
                                                    .context = 4096,
                                                    .norm_epsilon = 1e-5,
                                                    .pad_token = 32000,
                                                    .rope = rope});

  // transformers reads `embd_pdrop`, but never applies it.
  const double dropout = read_dropout(config, "resid_pdrop", 0);
  for (Block& block : model.decoder().blocks) {
    auto& attention = block.op<Attention>();
    attention.qkv.parts = {{"self_attn.qkv_proj", attention.qkv.outputs()}};
    attention.window = read_window(config, 0);
    auto& mlp = block.op<Mlp>();
    mlp.up.parts = {{"mlp.gate_up_proj", mlp.up.outputs()}};
    block.sublayer<Attention>().dropout = {"resid_attn_dropout", dropout};
    block.sublayer<Mlp>().dropout = {"resid_mlp_dropout", dropout};
  }
  model.tokenizer.ignores_named_class = true;
  // PEFT has no default for this family. These are the queries and values, as it takes of Llama.
  model.peft_targets = {"qkv_proj"};
  model.gguf = {.architecture = "phi3", .joins_gate = true, .rope_types = {"longrope"}};
  return model;
}

}  // namespace hone::arch
