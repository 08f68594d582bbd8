#include "worker/self_test/delta_net_cases.h"

#include "worker/ops/delta_net.h"

namespace hone::self_test {
namespace {

// Heads of 128, or of 16 in a narrow case. They range from a long memory to almost none.
ops::DeltaNet delta_layer(Trial& trial, std::int64_t width) {
  const std::int64_t dim = width > 160 ? 128 : 16;
  const std::int64_t key_heads = width >= 1024 ? width / 256 : dim == 128 ? 1 : 2;
  ops::DeltaNet layer{key_heads, 2 * key_heads, dim, dim};
  layer.convolution = &trial.weight({layer.channels(), 4}, 0.5);
  layer.a_log = &trial.weight({1, layer.value_heads});
  layer.a_log->value.copy_(at::linspace(-4, 3, layer.value_heads));
  layer.dt_bias = &trial.weight({1, layer.value_heads});
  layer.norm = &trial.weight({dim});
  layer.epsilon = 1e-2;
  return layer;
}

ops::Sequences delta_sequences(const std::vector<std::int64_t>& lengths, at::Device device) {
  const Tensor bounds =
      at::constant_pad_nd(at::tensor(lengths).cumsum(0), {1, 0}).to(at::kInt).to(device);
  return {lengths, lengths, bounds, bounds};
}

// A gradient of one value for each head is a few long sums, which may by chance be near 0. Their
// error is then large beside them alone, but not beside their like.
Tensor side_by_side(Tensors gradients) {
  for (Tensor& gradient : gradients) gradient = gradient.flatten();
  return at::cat(gradients);
}

// Forward and backward over three chunks or more; or generation's passes, each from the last one's
// state.
Operation delta_rule(Trial& trial, Size size) {
  const ops::DeltaNet layer = delta_layer(trial, size.width);
  const std::int64_t width = layer.channels() + layer.value_heads * (layer.value_dim + 2);
  if (size.form == 0) {
    const ops::Sequences sequences = delta_sequences({2, size.rows + 128}, trial.device());
    const Tensor projected = trial.input({size.rows + 130, width});
    return [=, &trial] {
      const Tensors all =
          trial.backward({ops::delta_net(trial.plan(), projected, layer, sequences)});
      return Tensors{all[0], all[1], all[2], side_by_side({all.begin() + 3, all.end()})};
    };
  }
  const Tensors passes =
      trial.noise({size.rows + 7, width}).split_with_sizes({size.rows + 1, 2, 4});
  return [=, &trial] {
    const at::NoGradGuard no_gradients;
    ops::RecurrentState state;
    Tensors outputs;
    for (const Tensor& projected : passes) {
      const ops::Sequences sequences = delta_sequences({1, projected.size(0) - 1}, trial.device());
      outputs.push_back(ops::delta_net(trial.plan(), projected, layer, sequences, &state));
    }
    return Tensors{at::cat(outputs), state.inputs, state.memory};
  };
}

}  // namespace

Case delta_net_case() { return {delta_rule, 2}; }

}  // namespace hone::self_test
