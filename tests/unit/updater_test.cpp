#include "worker/optim/updater.h"

#include "tests/unit/tensors.h"

namespace hone::optim {
namespace {

// One matrix of ones and one vector of ones, both trained.
struct Rig {
  arch::Module norm{};
  models::Parameters parameters;
  const ops::Weight& matrix =
      parameters.declare({.parts = {{"matrix", 1}}, .columns = 1, .trained = true}).weight;
  const ops::Weight& vector =
      parameters.declare({.parts = {{"vector", 1}}, .module = &norm, .trained = true}).weight;
  std::optional<Updater> updater;

  Rig(at::ScalarType dtype, const v1::JobSpec& spec, std::int64_t steps) {
    parameters.allocate(test_device(), tuned_plan(dtype));
    for (const models::View& view : parameters.views()) parameters.master_of(view).values.fill_(1);
    parameters.refresh_working_copies();
    updater.emplace(parameters, spec, steps);
  }

  // `gradient` is the matrix's, before the loss scale.
  UpdateResult step(double gradient, double loss = 1) {
    matrix.grad.copy_(updater->loss_scale() * gradient);
    const Tensor squares = matrix.grad.to(at::kDouble).square().sum();
    return UpdateResult::from(
        updater->step(at::full_like(squares, loss), squares, {arch::Role::kDecoder}).cpu());
  }
  double master() const {
    return parameters.master_of(parameters.views().front()).values.item<double>();
  }
};

v1::JobSpec spec_with(double rate, const std::string& schedule) {
  v1::JobSpec spec;
  spec.set_learning_rate(rate);
  spec.set_lr_scheduler_type(schedule);
  return spec;
}

TEST(Updater, SmallStepsAddUpInBf16) {
  Rig rig(at::kBFloat16, spec_with(1e-5, "constant"), 1000);
  for (int step = 0; step < 1000; ++step) rig.step(0.5);
  EXPECT_NEAR(rig.master(), 0.99, 5e-5);
  EXPECT_NEAR(rig.matrix.value.item<double>(), 0.99, 2e-3);
}

TEST(Updater, DecaysMatricesButNotVectors) {
  v1::JobSpec spec = spec_with(0.5, "constant");
  spec.set_weight_decay(0.25);
  Rig rig(at::kFloat, spec, 1);
  rig.step(0);
  EXPECT_EQ(rig.matrix.value.item<double>(), 0.875);
  EXPECT_EQ(rig.vector.value.item<double>(), 1);
}

TEST(Updater, UnscalesBeforeItClips) {
  // With a large epsilon the first update is rate * g / (g + epsilon), which shows the gradient's
  // size.
  v1::JobSpec spec = spec_with(1, "constant");
  spec.set_adam_epsilon(1);
  for (const auto& [gradient, clipped] : {std::pair(0.25, 0.25), std::pair(8.0, 1.0)}) {
    Rig rig(at::kHalf, spec, 1);
    EXPECT_EQ(rig.step(gradient).grad_norm, gradient);
    EXPECT_NEAR(rig.master(), 1 - clipped / (clipped + 1), 1e-6);
  }
}

TEST(Updater, AnOverflowSkipsTheStepHoldsTheScheduleAndHalvesTheScale) {
  Rig rig(at::kHalf, spec_with(0.4, "linear"), 4);
  EXPECT_EQ(rig.step(1).loss_scale, 65536);
  const double before = rig.master();
  EXPECT_TRUE(rig.step(INFINITY).skipped);
  EXPECT_EQ(rig.master(), before);

  const UpdateResult next = rig.step(1);
  EXPECT_FALSE(next.skipped);
  EXPECT_DOUBLE_EQ(next.rate, 0.3);
  EXPECT_EQ(next.loss_scale, 32768);
  EXPECT_NEAR(rig.master(), 1 - 0.4 - 0.3, 1e-5) << "the moments took in the skipped step";
}

TEST(Updater, TheScaleDoublesAfterTwoThousandGoodSteps) {
  Rig rig(at::kHalf, spec_with(0, "constant"), 10);
  internal::UpdaterState state = rig.updater->state();
  state.set_steps_at_scale(1998);
  rig.updater->restore(state);
  for (const double scale : {65536, 65536, 131072, 131072})
    EXPECT_EQ(rig.step(1).loss_scale, scale);
}

TEST(Updater, ANonFiniteLossOrGradientChangesNothing) {
  Rig rig(at::kFloat, spec_with(0.1, "constant"), 3);
  EXPECT_TRUE(rig.step(NAN).skipped);
  EXPECT_TRUE(rig.step(1, INFINITY).skipped);
  EXPECT_EQ(rig.master(), 1);
  EXPECT_EQ(rig.step(1).loss_scale, 1);
  EXPECT_NEAR(rig.master(), 0.9, 1e-6);
}

}  // namespace
}  // namespace hone::optim
