#include "worker/train/passes.h"

#include "data/examples/step_split.h"
#include "worker/objectives/load_balancing.h"

namespace hone::train {
namespace {

using PassKind = parallel::Sharding::Pass;

// Runs the passes whose picks must be known beforehand. The first can count its own between its
// forward and its backward pass, unless the ranks are then in the middle of gathering weights.
// Returns whether that is left to it.
bool count_picks(const Engine& engine, std::span<const Examples> passes, const arch::Layout& layout,
                 const Outputs::Options& training, LoadBalancing& balancing) {
  const at::NoGradGuard no_gradients;
  const bool leaves_first = engine.model.parameters().shard_config().stage < 3;
  for (const Examples& pass : passes.subspan(leaves_first ? 1 : 0)) {
    if (pass.empty()) continue;
    engine.sharding.begin_pass(PassKind::kWithoutGradients);
    balancing.count(Outputs(engine, pass, layout, training));
  }
  engine.sharding.serve_the_others();
  if (!leaves_first) balancing.finish_counting();
  return leaves_first;
}

// Adds up what the objective makes of this rank's passes, and then of all ranks'.
class Tally {
 public:
  Tally(const Engine& engine, const Objective& objective, Examples examples,
        const arch::Layout& layout, double balancing_weight)
      : engine_(engine),
        objective_(objective),
        divisor_(objective.divisor(examples)),
        balancing_weight_(balancing_weight),
        given_(objective.prepare(examples, layout)),
        sum_(at::zeros(
            {},
            at::TensorOptions(engine.model.device()).dtype(ops::sum_dtype(engine.model.plan())))) {
    if (objective.figure_count() > 0)
      figures_ = sum_.new_zeros({std::ssize(examples), objective.figure_count()}, at::kFloat);
    if (balancing_weight > 0) balancing_.emplace(engine, examples);
  }

  double divisor() const { return divisor_; }
  // Null unless the loss has such a term.
  LoadBalancing* balancing() { return balancing_ ? &*balancing_ : nullptr; }

  // Returns the objective's loss.
  Tensor add(Examples pass, Outputs& outputs) {
    const Tensor rows =
        given_.defined() || figures_.defined() ? indices_of(pass, sum_.device()) : Tensor();
    const Objective::Loss loss =
        objective_.loss(outputs, given_.defined() ? given_.index_select(0, rows) : given_);
    sum_ += loss.sum.detach();
    if (figures_.defined()) figures_.index_copy_(0, rows, loss.figures.detach());
    return loss.sum;
  }

  StepLoss finish() const {
    const Tensor sums = balancing_ ? at::stack({sum_, balancing_->own_share()}) : sum_.view(1);
    engine_.ranks().device.sum(sums)();
    if (figures_.defined()) engine_.ranks().device.sum(figures_)();
    if (!balancing_) return {sum_ / divisor_, {}, figures_};
    return {sums[0] / divisor_ + balancing_weight_ * sums[1], sums[1], figures_};
  }

 private:
  const Engine& engine_;
  const Objective& objective_;
  double divisor_;
  double balancing_weight_;
  Tensor given_;
  Tensor sum_;
  Tensor figures_;
  std::optional<LoadBalancing> balancing_;
};

}  // namespace

StepLoss forward_backward(const Engine& engine, const Objective& objective, Examples examples,
                          const arch::Layout& layout, const Tensor& loss_scale,
                          std::optional<std::uint64_t> step_key, double balancing_weight) {
  Tally tally(engine, objective, examples, layout, balancing_weight);
  LoadBalancing* const balancing = tally.balancing();
  const Outputs::Options training{.scale = (loss_scale / tally.divisor()).to(at::kFloat),
                                  .step_key = step_key,
                                  .sums_router_load = balancing != nullptr};
  const data::StepSplit split(examples, engine.ranks().size(), layout);
  std::vector<Examples> passes = split.passes_of(engine.ranks().rank());
  // All ranks exchange gradients in each pass, so those with fewer make empty ones.
  for (int rank = 0; rank < engine.ranks().size(); ++rank)
    passes.resize(std::max(passes.size(), split.passes_of(rank).size()));

  bool is_counting = balancing && count_picks(engine, passes, split.layout(), training, *balancing);
  for (const Examples& pass : passes) {
    engine.sharding.begin_pass(&pass == &passes.back() ? PassKind::kLast
                                                       : PassKind::kBeforeTheLast);
    std::optional<Outputs> outputs;
    if (!pass.empty()) outputs.emplace(engine, pass, split.layout(), training);
    if (std::exchange(is_counting, false)) {
      if (outputs) balancing->count(*outputs);
      balancing->finish_counting();
    }
    if (outputs) {
      const Tensor loss = tally.add(pass, *outputs);
      outputs->backward(balancing ? loss + balancing->share_of(outputs->router_load()) *
                                               (balancing_weight * tally.divisor())
                                  : loss);
      outputs.reset();
    }
    engine.sharding.end_pass();
  }
  return tally.finish();
}

StepLoss evaluate_loss(const Engine& engine, const Objective& objective, Examples examples,
                       const arch::Layout& layout, double balancing_weight) {
  Tally tally(engine, objective, examples, layout, balancing_weight);
  LoadBalancing* const balancing = tally.balancing();
  for_each_pass(engine, examples, layout,
                {.sums_router_load = balancing != nullptr, .decodes_ahead = true},
                [&](Examples pass, Outputs& outputs) {
                  tally.add(pass, outputs);
                  if (balancing) balancing->count(outputs);
                });
  if (balancing) balancing->finish_counting();
  return tally.finish();
}

void prefetch(const Engine& engine, Examples examples, const arch::Layout& layout) {
  engine.images.expect(
      data::StepSplit(examples, engine.ranks().size(), layout).share_of(engine.ranks().rank()));
}

std::set<arch::Role> roles_run_by(Examples examples) {
  using enum arch::Role;
  const auto has_image = [](const data::Example& example) {
    return std::ranges::any_of(example.ids, data::is_image_id);
  };
  if (std::ranges::any_of(examples, has_image))
    return {kTower, kProjector, kAggregator, kEncoder, kDecoder};
  return {kEncoder, kDecoder};
}

}  // namespace hone::train
