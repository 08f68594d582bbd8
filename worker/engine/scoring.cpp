#include "worker/engine/scoring.h"

#include "data/examples/step_split.h"
#include "worker/ops/transfer.h"

namespace hone::train {

void for_each_pass(const Engine& engine, Examples examples, const arch::Layout& layout,
                   const Outputs::Options& options,
                   const std::function<void(Examples pass, Outputs& outputs)>& visit) {
  const at::NoGradGuard no_gradients;
  const data::StepSplit split(examples, engine.ranks().size(), layout);
  const std::vector<Examples> passes = split.passes_of(engine.ranks().rank());
  for (std::size_t next = 1; const Examples pass : passes) {
    if (options.decodes_ahead && next == 1) engine.images.expect(pass);
    if (options.decodes_ahead && next < passes.size()) engine.images.expect(passes[next]);
    ++next;
    engine.sharding.begin_pass(parallel::Sharding::Pass::kWithoutGradients);
    Outputs outputs(engine, pass, split.layout(), options);
    visit(pass, outputs);
  }
  engine.sharding.serve_the_others();
}

Tensor score(const Engine& engine, Examples examples, const arch::Layout& layout,
             bool without_adapter) {
  const at::Device device = engine.model.device();
  const std::int64_t sides = std::ssize(data::sequences_of(examples.first(1)));
  Tensor scores = at::zeros({std::ssize(examples), sides}, at::TensorOptions(device));
  for_each_pass(engine, examples, layout, {.without_adapter = without_adapter},
                [&](Examples pass, Outputs& outputs) {
                  scores.index_copy_(0, indices_of(pass, device),
                                     outputs.log_probs().sums.view({-1, sides}));
                });
  engine.ranks().device.sum(scores)();
  return scores;
}

Tensor indices_of(Examples examples, at::Device device) {
  std::vector<std::int32_t> indices;
  for (const data::Example& example : examples)
    indices.push_back(static_cast<std::int32_t>(example.index));
  return ops::send_together({indices}, device).front().to(at::kLong);
}

Tensor send_table(std::span<const float> values, std::int64_t columns, at::Device device) {
  const Tensor table =
      ops::host_buffer({std::ssize(values) / columns, columns}, at::kFloat, device);
  std::ranges::copy(values, table.data_ptr<float>());
  return table.to(device, /*non_blocking=*/true);
}

}  // namespace hone::train
