// Whole models with random weights, small enough for many steps in a unit test.
#pragma once

#include "arch/families/families.h"
#include "tests/unit/tensors.h"
#include "worker/adapters/lora.h"
#include "worker/train/passes.h"

namespace hone::train {

inline constexpr arch::Layout kWhole{1000, 1000};

inline Json tiny_keys(const std::string& type) {
  return {{"model_type", type},
          {"vocab_size", 40},
          {"hidden_size", 32},
          {"intermediate_size", 24},
          {"num_hidden_layers", 2},
          {"num_attention_heads", 2},
          {"num_key_value_heads", 1},
          {"head_dim", 16},
          {"n_embd", 32},
          {"n_head", 2},
          {"n_layer", 2},
          {"n_positions", 16},
          {"d_model", 32},
          {"d_kv", 8},
          {"d_ff", 24},
          {"num_layers", 2},
          {"num_heads", 2},
          {"encoder_layers", 1},
          {"decoder_layers", 2},
          {"encoder_attention_heads", 4},
          {"decoder_attention_heads", 2},
          {"encoder_ffn_dim", 16},
          {"decoder_ffn_dim", 24},
          {"max_position_embeddings", 16},
          {"pad_token_id", 0},
          {"decoder_start_token_id", 0}};
}

inline arch::Architecture tiny(const std::string& type, const Json& more = Json::object()) {
  Json config = tiny_keys(type);
  config.update(more);
  return arch::parse_architecture(config);
}

// Between them they have each kind of layer and of slot.
inline std::vector<arch::Architecture> hybrids_and_mixtures(double dropout = 0.2) {
  const Json keys = {
      {"num_hidden_layers", 4},
      {"sliding_window", 3},
      // A delta net's first outputs can be all but 0, and a norm then magnifies their rounding.
      {"rms_norm_eps", 1e-3},
      {"attention_dropout", dropout},
      {"num_experts", 4},
      {"num_experts_per_tok", 2},
      {"moe_intermediate_size", 16},
      {"shared_expert_intermediate_size", 16},
      {"router_aux_loss_coef", 1},
      {"linear_num_key_heads", 2},
      {"linear_num_value_heads", 4},
      {"linear_key_head_dim", 16},
      {"linear_value_head_dim", 16}};
  Json gemma = keys;
  gemma.update({{"layer_types",
                 {"sliding_attention", "full_attention", "sliding_attention", "full_attention"}},
                {"num_kv_shared_layers", 2},
                {"global_head_dim", 32},
                {"vocab_size_per_layer_input", 40},
                {"hidden_size_per_layer_input", 16},
                {"enable_moe_block", true},
                {"top_k_experts", 2}});
  return {tiny("qwen3_5_moe_text", keys), tiny("gpt_oss", keys), tiny("mixtral", keys),
          tiny("gemma4_text", gemma)};
}

inline arch::LoraConfig lora(double dropout) {
  return {.rank = 4, .alpha = 8, .dropout = dropout, .targets = {"all-linear", "lm_head"}};
}

// Its head is frozen.
inline arch::LoraConfig lora_in_blocks() {
  return {.rank = 4, .alpha = 8, .targets = {"all-linear"}};
}

struct Model {
  models::Model network;
  parallel::Ranks alone;
  mutable parallel::Sharding sharding{alone, network.parameters()};
  mutable ImageFeed images{network};
  Engine engine{network, sharding, images};

  explicit Model(const arch::Architecture& config,
                 const std::optional<arch::LoraConfig>& adapter = {},
                 KernelPlan plan = tuned_plan())
      : network(config) {
    models::Parameters& parameters = network.parameters();
    for (models::Parameter& parameter : parameters.all())
      parameter.trained = !adapter && !parameter.is_constant();
    if (adapter) {
      arch::LoraConfig written_out = *adapter;
      written_out.write_out_targets(config);
      adapters::attach_lora(network, written_out);
    }
    if (plan.has(Kernel::kWideLora)) plan.margin = adapters::widen_for_lora(network);
    parameters.allocate(test_device(), plan);
    for (const models::View& view : parameters.views()) {
      const auto shape = view.parameter->stored_shape(view.part);
      parameters.assign(view, noise(shape, at::kFloat, ops::derive(0, view.name)) * 0.1 +
                                  (shape.size() == 1 ? 0.5 : 0));
    }
    parameters.refresh_working_copies();
  }

  // The loss, and all gradients.
  Tensors step(Examples examples, const arch::Layout& layout, std::uint64_t key = 1,
               const Objective& objective = *make_cross_entropy({})) const {
    const Tensor one = at::ones({}, at::TensorOptions(test_device()).dtype(at::kDouble));
    const Tensor loss =
        forward_backward(engine, objective, data::unpack(examples), layout, one, key,
                         network.architecture().router_aux_loss_coef.value_or(0))
            .total;
    Tensors gradients;
    for (const models::Unit& unit : network.parameters().units()) {
      gradients.push_back(unit.gradient.whole.clone());
      unit.gradient.whole.zero_();
    }
    return {loss, at::cat(gradients)};
  }

  Tensor logits(Examples examples) const {
    BatchBuilder builder;
    builder.add_examples(examples, network.architecture(), {}, {});
    const at::NoGradGuard no_gradients;
    sharding.begin_pass(parallel::Sharding::Pass::kWithoutGradients);
    return network.logits(network.forward(builder.build(engine).batch, sharding).states);
  }
};

}  // namespace hone::train
