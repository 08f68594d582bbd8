// A reward model: a pair's chosen side is to score higher than its rejected one, by its margin.
#include "worker/objectives/objective.h"

namespace hone::train {
namespace {

class Reward final : public Objective {
 public:
  Reward(const v1::JobSpec& spec, const Engine& engine)
      : device_(engine.model.device()), centring_(spec.center_rewards_coefficient()) {}

  Tensor prepare(Examples step, const arch::Layout& /*layout*/) const override {
    std::vector<float> margins;
    for (const data::Example& pair : step)
      margins.push_back(pair.values.empty() ? 0 : pair.values.front());
    return send_table(margins, 1, device_);
  }

  Loss loss(Outputs& outputs, const Tensor& margins) const override {
    const Tensor rewards = outputs.scores().view({-1, 2});
    const Tensor lead = rewards.select(1, 0) - rewards.select(1, 1) - margins.squeeze(1);
    return {(centring_ * rewards.sum(1).square() - at::log_sigmoid(lead)).sum(), rewards};
  }

  std::int64_t figure_count() const override { return 2; }

  Metrics metrics(const Tensor& rewards, bool /*is_evaluation*/) const override {
    const Tensor leads = rewards.select(1, 0) - rewards.select(1, 1);
    return {{"accuracy", leads.gt(0).to(at::kDouble).mean().item<double>()},
            {"margin", leads.mean().item<double>()},
            {"min_reward", rewards.min().item<double>()},
            {"mean_reward", rewards.mean().item<double>()},
            {"max_reward", rewards.max().item<double>()}};
  }

 private:
  at::Device device_;
  double centring_;
};

}  // namespace

std::unique_ptr<Objective> make_reward(const v1::JobSpec& spec, const Engine& engine) {
  return std::make_unique<Reward>(spec, engine);
}

}  // namespace hone::train
