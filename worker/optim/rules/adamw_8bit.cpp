// bitsandbytes' AdamW, whose moments take a byte a value.
#include "worker/optim/rule.h"

namespace hone::optim {
namespace {

class In8Bits final : public Rule {
 public:
  In8Bits(const ops::KernelPlan& plan, const Tensor& weight, const ops::AdamWSettings& settings)
      : plan_(plan),
        settings_(settings),
        mean_(ops::Coded::zeros(weight.numel(), weight.device())),
        mean_square_(ops::Coded::zeros(weight.numel(), weight.device())) {}

  bool reads_step() const override { return false; }
  void update(const ops::Trained& tensor, const Step& step) override {
    ops::adamw_8bit_(plan_, tensor, mean_, mean_square_, settings_, step.on_device);
  }

  States state() const override {
    using enum State::Form;
    return {{"exp_avg.codes", mean_.codes, kCodes},
            {"exp_avg.scales", mean_.scales, kScales},
            {"exp_avg_sq.codes", mean_square_.codes, kCodes},
            {"exp_avg_sq.scales", mean_square_.scales, kScales}};
  }

 private:
  ops::KernelPlan plan_;
  ops::AdamWSettings settings_;
  ops::Coded mean_;
  ops::Coded mean_square_;
};

}  // namespace

// Most rows of an embedding's gradient are zero in any one step, which 8 bits bear badly.
std::unique_ptr<Rule> adamw_8bit_rule(const Subject& subject, const Setup& setup) {
  const ops::AdamWSettings settings = setup.adam(subject.weight_decay);
  if (subject.is_embedding || subject.count < spec::kLeastFor8Bits)
    return std::make_unique<AdamWRule>(setup.plan, subject.weight, settings);
  return std::make_unique<In8Bits>(setup.plan, subject.weight, settings);
}

std::unique_ptr<Optimizer> make_adamw_8bit(const Setup& setup) {
  return by_tensor(setup, [&](const Subject& subject) { return adamw_8bit_rule(subject, setup); });
}

}  // namespace hone::optim
