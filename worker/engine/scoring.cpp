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

namespace {

// `of_pass` gives a row of that shape for each example.
Tensor collect(const Engine& engine, Examples examples, const arch::Layout& layout,
               const Outputs::Options& options, std::vector<std::int64_t> shape,
               const std::function<Tensor(Examples, Outputs&)>& of_pass) {
  const at::Device device = engine.model.device();
  shape.insert(shape.begin(), std::ssize(examples));
  Tensor all = at::zeros(shape, at::TensorOptions(device));
  shape.front() = -1;
  for_each_pass(engine, examples, layout, options, [&](Examples pass, Outputs& outputs) {
    all.index_copy_(0, indices_of(pass, device), of_pass(pass, outputs).view(shape));
  });
  engine.ranks().device.sum(all)();
  return all;
}

}  // namespace

Tensor score(const Engine& engine, Examples examples, const arch::Layout& layout,
             bool without_adapter) {
  return collect(engine, examples, layout, {.without_adapter = without_adapter},
                 {std::ssize(data::sequences_of(examples.first(1)))},
                 [](Examples, Outputs& outputs) { return outputs.log_probs().sums; });
}

Tensor score_tokens(const Engine& engine, Examples examples, const arch::Layout& layout,
                    std::int64_t width, double temperature, bool without_adapter) {
  return collect(engine, examples, layout, {.without_adapter = without_adapter}, {width},
                 [&](Examples, Outputs& outputs) {
                   return outputs.token_log_probs(width, temperature).values;
                 });
}

Tensor classify(const Engine& engine, Examples examples, const arch::Layout& layout) {
  const std::int64_t labels = engine.model.architecture().head_outputs();
  return collect(engine, examples, layout, {}, {2, labels}, [&](Examples pass, Outputs& outputs) {
    std::vector<std::int32_t> rows;
    for (std::int32_t first = 0; const data::Example& example : pass) {
      rows.push_back(first);
      if (data::sequences_of({&example, 1}).size() > 1) rows.push_back(first + 1);
      first += 2;
    }
    const Tensor scores = outputs.scores();
    return scores.new_zeros({2 * std::ssize(pass), labels})
        .index_copy_(0, ops::send_together({rows}, scores.device()).front().to(at::kLong), scores);
  });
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
