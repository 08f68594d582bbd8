#include "worker/train/passes.h"

#include "data/examples/sampler.h"

namespace hone::train {
namespace {

using PassKind = parallel::Sharding::Pass;

data::RankShare own_share(const Engine& engine, Examples examples) {
  return data::split_by_rank(examples, engine.ranks().size())[engine.ranks().rank()];
}

}  // namespace

Tensor forward_backward(const Engine& engine, const Objective& objective, Examples examples,
                        const arch::Layout& layout, const Tensor& loss_scale,
                        std::uint64_t step_key) {
  const double divisor = objective.divisor(examples);
  const Outputs::Training training{step_key, (loss_scale / divisor).to(at::kFloat)};
  const std::vector<data::RankShare> shares = data::split_by_rank(examples, engine.ranks().size());
  std::vector<Examples> passes =
      data::split_into_passes(shares[engine.ranks().rank()], layout.tokens_per_pass);
  // All ranks exchange gradients in each pass, so those with fewer make empty ones.
  for (const data::RankShare& share : shares)
    passes.resize(
        std::max(passes.size(), data::split_into_passes(share, layout.tokens_per_pass).size()));

  Tensor sum = at::zeros_like(loss_scale);
  for (const Examples& pass : passes) {
    engine.sharding.begin_pass(&pass == &passes.back() ? PassKind::kLast
                                                       : PassKind::kBeforeTheLast);
    if (!pass.empty()) {
      Outputs outputs(engine, pass, layout, training);
      const Tensor loss = objective.loss(pass, outputs);
      outputs.backward(loss);
      sum += loss.detach();
    }
    engine.sharding.end_pass();
  }
  engine.ranks().device.sum(sum.view(1))();
  return sum / divisor;
}

Tensor evaluate_loss(const Engine& engine, const Objective& objective, Examples examples,
                     const arch::Layout& layout) {
  const at::NoGradGuard no_gradients;
  const data::RankShare share = own_share(engine, examples);
  const std::vector<Examples> passes = data::split_into_passes(share, layout.tokens_per_pass);
  Tensor sum = at::zeros(
      {}, at::TensorOptions(engine.model.device()).dtype(ops::sum_dtype(engine.model.plan())));
  if (!passes.empty()) engine.images.expect(passes.front());
  for (std::size_t next = 1; const Examples pass : passes) {
    if (next < passes.size()) engine.images.expect(passes[next++]);
    engine.sharding.begin_pass(PassKind::kWithoutGradients);
    Outputs outputs(engine, pass, layout, std::nullopt);
    sum += objective.loss(pass, outputs);
  }
  engine.sharding.serve_the_others();
  engine.ranks().device.sum(sum.view(1))();
  return sum / objective.divisor(examples);
}

void prefetch(const Engine& engine, Examples examples) {
  engine.images.expect(own_share(engine, examples));
}

std::set<arch::Role> roles_run_by(Examples examples) {
  using enum arch::Role;
  const auto has_image = [](const data::Example& example) {
    return std::ranges::any_of(example.ids, data::is_image_id);
  };
  if (std::ranges::any_of(examples, has_image)) return {kTower, kProjector, kEncoder, kDecoder};
  return {kEncoder, kDecoder};
}

}  // namespace hone::train
