#include "worker/train/passes.h"

#include "data/examples/sampler.h"
#include "worker/objectives/load_balancing.h"

namespace hone::train {
namespace {

using PassKind = parallel::Sharding::Pass;

data::RankShare own_share(const Engine& engine, Examples examples) {
  return data::split_by_rank(examples, engine.ranks().size())[engine.ranks().rank()];
}

// Runs the passes whose picks must be known beforehand. The first can count its own between its
// forward and its backward pass, unless the ranks are then in the middle of gathering weights.
// Returns whether that is left to it.
bool count_picks(const Engine& engine, std::span<const Examples> passes, const arch::Layout& layout,
                 const Outputs::Training& training, LoadBalancing& balancing) {
  const at::NoGradGuard no_gradients;
  const bool leaves_first = engine.model.parameters().shard_config().stage < 3;
  for (const Examples& pass : passes.subspan(leaves_first ? 1 : 0)) {
    if (pass.empty()) continue;
    engine.sharding.begin_pass(PassKind::kWithoutGradients);
    balancing.count(Outputs(engine, pass, layout, training, /*sums_router_load=*/true));
  }
  engine.sharding.serve_the_others();
  if (!leaves_first) balancing.finish_counting();
  return leaves_first;
}

// `sum` is this rank's, of the objective's losses.
StepLoss finish(const Engine& engine, const Tensor& sum, double divisor,
                const std::optional<LoadBalancing>& balancing, double balancing_weight) {
  const Tensor sums = balancing ? at::stack({sum, balancing->own_share()}) : sum.view(1);
  engine.ranks().device.sum(sums)();
  if (!balancing) return {sum / divisor};
  return {sums[0] / divisor + balancing_weight * sums[1], sums[1]};
}

}  // namespace

StepLoss forward_backward(const Engine& engine, const Objective& objective, Examples examples,
                          const arch::Layout& layout, const Tensor& loss_scale,
                          std::uint64_t step_key, double balancing_weight) {
  const double divisor = objective.divisor(examples);
  const Outputs::Training training{step_key, (loss_scale / divisor).to(at::kFloat)};
  const std::vector<data::RankShare> shares = data::split_by_rank(examples, engine.ranks().size());
  std::vector<Examples> passes =
      data::split_into_passes(shares[engine.ranks().rank()], layout.tokens_per_pass);
  // All ranks exchange gradients in each pass, so those with fewer make empty ones.
  for (const data::RankShare& share : shares)
    passes.resize(
        std::max(passes.size(), data::split_into_passes(share, layout.tokens_per_pass).size()));

  std::optional<LoadBalancing> balancing;
  if (balancing_weight > 0) balancing.emplace(engine, examples);
  bool is_counting = balancing && count_picks(engine, passes, layout, training, *balancing);

  Tensor sum = at::zeros_like(loss_scale);
  for (const Examples& pass : passes) {
    engine.sharding.begin_pass(&pass == &passes.back() ? PassKind::kLast
                                                       : PassKind::kBeforeTheLast);
    std::optional<Outputs> outputs;
    if (!pass.empty()) outputs.emplace(engine, pass, layout, training, balancing.has_value());
    if (std::exchange(is_counting, false)) {
      if (outputs) balancing->count(*outputs);
      balancing->finish_counting();
    }
    if (outputs) {
      const Tensor loss = objective.loss(pass, *outputs);
      outputs->backward(balancing ? loss + balancing->share_of(outputs->router_load()) *
                                               (balancing_weight * divisor)
                                  : loss);
      sum += loss.detach();
      outputs.reset();
    }
    engine.sharding.end_pass();
  }
  return finish(engine, sum, divisor, balancing, balancing_weight);
}

StepLoss evaluate_loss(const Engine& engine, const Objective& objective, Examples examples,
                       const arch::Layout& layout, double balancing_weight) {
  const at::NoGradGuard no_gradients;
  const data::RankShare share = own_share(engine, examples);
  const std::vector<Examples> passes = data::split_into_passes(share, layout.tokens_per_pass);
  Tensor sum = at::zeros(
      {}, at::TensorOptions(engine.model.device()).dtype(ops::sum_dtype(engine.model.plan())));
  std::optional<LoadBalancing> balancing;
  if (balancing_weight > 0) balancing.emplace(engine, examples);
  if (!passes.empty()) engine.images.expect(passes.front());
  for (std::size_t next = 1; const Examples pass : passes) {
    if (next < passes.size()) engine.images.expect(passes[next++]);
    engine.sharding.begin_pass(PassKind::kWithoutGradients);
    Outputs outputs(engine, pass, layout, std::nullopt, balancing.has_value());
    sum += objective.loss(pass, outputs);
    if (balancing) balancing->count(outputs);
  }
  engine.sharding.serve_the_others();
  if (balancing) balancing->finish_counting();
  return finish(engine, sum, objective.divisor(examples), balancing, balancing_weight);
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
