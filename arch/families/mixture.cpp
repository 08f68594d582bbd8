#include "arch/families/mixture.h"

namespace hone::arch {

MixtureSizes read_mixture_sizes(Fields& config, const MixtureSizes& defaults) {
  constexpr std::int64_t kMostExperts = 4096;
  const char* key = config.mentions("num_local_experts") ? "num_local_experts" : "num_experts";
  return {read_size(config, key, defaults.experts, kMostExperts),
          read_size(config, "num_experts_per_tok", defaults.top_k), defaults.wide};
}

Experts experts_like(const Mlp& mlp, const MixtureSizes& sizes, const std::string& path,
                     const std::string& router_path) {
  if (sizes.top_k > sizes.experts)
    refuse("config.json: a token cannot pick {} of {} experts", sizes.top_k, sizes.experts);
  if (mlp.activation != Activation::kSilu && mlp.activation != Activation::kGeluTanh)
    refuse("config.json: the experts' activation must be silu or gelu_pytorch_tanh");
  const std::int64_t width = mlp.up.inputs;
  return {
      .router = Router{Linear{{{router_path, sizes.experts}}, width}, sizes.top_k},
      .gate_up = StackedLinear{path + ".gate_up_proj",
                               sizes.experts,
                               2 * sizes.wide,
                               width,
                               {"gate_proj", "up_proj"}},
      .down = StackedLinear{path + ".down_proj", sizes.experts, width, sizes.wide, {"down_proj"}},
      .activation = mlp.activation};
}

double read_balancing(Fields& config) {
  const double weight = config.get("router_aux_loss_coef", 0.001);
  if (weight < 0) refuse("config.json: router_aux_loss_coef cannot be {}", weight);
  return weight;
}

}  // namespace hone::arch
