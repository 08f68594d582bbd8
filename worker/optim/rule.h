// Optimizers that treat each tensor by itself.
#pragma once

#include "worker/optim/optimizer.h"

namespace hone::optim {

using at::Tensor;

struct State {
  // How it is divided when the tensor is.
  enum class Form { kLikeTheTensor, kCodes, kScales, kWhole };

  std::string name;
  Tensor tensor;
  Form form = Form::kLikeTheTensor;
};
using States = std::vector<State>;

// The optimizer of one tensor. A matrix comes as [outputs, inputs], and a rank's part of a tensor
// as a vector, which may be empty.
class Rule {
 public:
  virtual ~Rule() = default;
  // As Optimizer's, and its undoing for a step that is skipped.
  virtual bool begin_step(const ops::Trained& /*tensor*/) { return false; }
  virtual void skip_step(const ops::Trained& /*tensor*/) {}
  // As Optimizer's. If no rule does, `update` is also called for a step that is skipped.
  virtual bool reads_step() const { return true; }
  // By default it divides the gradient, calls `move`, refreshes the working copy and clears the
  // gradient.
  virtual void update(const ops::Trained& tensor, const Step& step);
  virtual States state() const = 0;

 protected:
  // It may write over the gradient.
  virtual void move(const Tensor& /*weight*/, const Tensor& /*gradient*/, const Step& /*step*/) {}
};

struct Subject {
  // The path of the module that has the tensor.
  std::string module;
  bool is_embedding;
  // The fp32 master, with its first values.
  Tensor weight;
  // 0 for a tensor without decay.
  double weight_decay;
  // Of the whole tensor.
  std::int64_t count = weight.numel();
};
using RuleMaker = std::function<std::unique_ptr<Rule>(const Subject&)>;

std::unique_ptr<Optimizer> by_tensor(const Setup& setup, const RuleMaker& make);

// The rules that others build on.
class AdamWRule : public Rule {
 public:
  AdamWRule(const ops::KernelPlan& plan, const Tensor& weight, const ops::AdamWSettings& settings)
      : settings_(settings),
        plan_(plan),
        mean_(at::zeros_like(weight)),
        mean_square_(at::zeros_like(weight)) {}

  bool reads_step() const override { return false; }
  void update(const ops::Trained& tensor, const Step& step) override {
    ops::adamw_(plan_, tensor, mean_, mean_square_, settings_, step.on_device);
  }
  States state() const override { return {{"exp_avg", mean_}, {"exp_avg_sq", mean_square_}}; }

 protected:
  ops::AdamWSettings settings_;

 private:
  ops::KernelPlan plan_;
  Tensor mean_;
  Tensor mean_square_;
};

std::unique_ptr<Rule> adafactor_rule(const Subject& subject, const Setup& setup);
std::unique_ptr<Rule> adamw_8bit_rule(const Subject& subject, const Setup& setup);

}  // namespace hone::optim
