// Plants a fault of each kind that the stand-in device is there to catch; and counts on it the
// launches and bytes that the tuned path is meant to save.
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <gmock/gmock.h>

#include <csignal>

#include "tests/standin/streams.h"
#include "tests/unit/tensors.h"
#include "worker/ops/adamw.h"
#include "worker/ops/attention.h"
#include "worker/ops/cross_entropy.h"
#include "worker/ops/experts.h"
#include "worker/ops/gate.h"
#include "worker/ops/linear.h"
#include "worker/ops/product.h"
#include "worker/ops/transfer.h"

namespace hone::standin {
namespace {

const at::Device kT4(at::kCUDA, 1);  // NOLINT(bugprone-throwing-static-initialization)

auto Fails(const std::string& words) {
  return testing::ThrowsMessage<c10::Error>(testing::HasSubstr(words));
}

Tensor ones(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat,
            at::Device device = test_device()) {
  return at::ones(shape, at::TensorOptions(device).dtype(dtype));
}

Counters cost_of(const std::function<void()>& work) {
  const Counters before = counters();
  work();
  return {counters().launches - before.launches, counters().bytes - before.bytes,
          counters().waits - before.waits,
          counters().unaligned_products - before.unaligned_products};
}

TEST(Standin, RefusesMixedDevices) {
  EXPECT_THAT([] { ones({2}) + at::ones({2}); }, Fails("same device"));
  EXPECT_THAT([] { ones({2}).index_select(0, at::zeros({1}, at::kLong)); }, Fails("same device"));
  EXPECT_THAT([] { ones({2}) + ones({2}, at::kFloat, kT4); }, Fails("same device"));
  EXPECT_EQ((ones({}) + at::ones({})).item<float>(), 2) << "a scalar may come from the host";
}

TEST(Standin, AKernelReachesOnlyItsOwnCardsTensors) {
  const auto loss_with = [](const Tensor& labels) {
    ops::cross_entropy_(tuned_plan(), ones({1, 8}), labels, 0, {});
  };
  EXPECT_THAT([&] { loss_with(at::ones({1}, at::kInt)); }, Fails("the host's"));
  EXPECT_THAT([&] { loss_with(ones({1}, at::kInt, kT4)); }, Fails("another card's"));
  EXPECT_THAT([&] { loss_with(ones({1}, at::kInt) * 8); }, Fails("past a tensor's end"));
  EXPECT_THAT(
      [] {
        ops::cross_entropy_(tuned_plan(), ones({1, 16}).slice(1, 1, 9), ones({1}, at::kInt), 0, {});
      },
      Fails("misaligned"));
  EXPECT_THAT([] { ops::gated(tuned_plan(), ones({1, 16}, at::kFloat, kT4), ops::Gate::kSilu); },
              Fails("another stream"));
}

TEST(StandinDeathTest, TheHostCannotReadDeviceMemory) {
  const Tensor values = ones({2});
  EXPECT_EXIT(std::exit(static_cast<int>(*values.data_ptr<float>())),
              testing::KilledBySignal(SIGSEGV), "");
}

TEST(Standin, NewMemoryIsNotANumber) {
  EXPECT_TRUE(at::empty({5}, test_device()).isnan().all().item<bool>());
}

TEST(Standin, ACopyToTheHostArrivesOnlyWithAWait) {
  const Tensor place = ops::host_buffer({3}, at::kFloat, test_device()).zero_();
  const ops::HostCopy copy(ones({3}), place);
  EXPECT_TRUE(place.isnan().all().item<bool>());
  const Tensor back = place.to(test_device(), /*non_blocking=*/true);
  EXPECT_TRUE(place.isnan().all().item<bool>());
  EXPECT_TRUE(copy.wait().equal(at::ones({3})));
  EXPECT_TRUE(back.equal(ones({3})));
}

TEST(Standin, PinnedMemoryMustNotChangeWhileItIsSent) {
  const Tensor place = ops::host_buffer({3}, at::kFloat, test_device()).zero_();
  const Tensor sent = place.to(test_device(), /*non_blocking=*/true);
  place.fill_(1);
  EXPECT_THAT([&] { sent.cpu(); }, Fails("changed pinned memory"));
}

TEST(Standin, AStreamMustWaitForAnothersWork) {
  const c10::Stream side = c10::impl::VirtualGuardImpl(at::kCUDA).getNewStream(test_device());
  const Tensor values = ones({3});
  const auto add_on = [&](c10::Stream stream) {
    const c10::StreamGuard on_it(stream);
    values.add_(1);
  };
  const auto hand_over = [](c10::Stream from, c10::Stream to) {
    c10::Event done(at::kCUDA);
    done.record(from);
    done.block(to);
  };
  EXPECT_THAT([&] { add_on(side); }, Fails("without having waited"));
  hand_over(current_stream(), side);
  add_on(side);
  EXPECT_THAT([&] { values.cpu(); }, Fails("without having waited"));
  hand_over(side, current_stream());
  EXPECT_EQ(values.sum().item<float>(), 6);
}

TEST(Standin, RunsOutOfMemory) {
  EXPECT_THROW(at::empty({std::int64_t{16} << 30}, at::TensorOptions(kT4).dtype(at::kByte)),
               c10::OutOfMemoryError);
}

TEST(Standin, HasNoFp64OnAnotherMakersCard) {
  EXPECT_THAT([] { ones({2}, at::kFloat, {at::kCUDA, 6}).sum(at::kDouble); }, Fails("no fp64"));
}

TEST(Standin, RefusesWhatTheLibrariesRefuse) {
  const auto attend = [](Kernel kernel, const Tensor& q, at::ScalarType of_bounds = at::kInt) {
    const Tensor bounds = at::tensor({0, 64}).to(q.device(), of_bounds);
    ops::attention({.is_cpu = false, .kernels = {kernel}}, {q, q, q}, {{64}, {64}, bounds, bounds},
                   {}, {});
  };
  const Tensor heads = ones({64, 1, 8}, at::kHalf);
  EXPECT_THAT([&] { attend(Kernel::kFlashAttention, ones({64, 1, 8}, at::kHalf, kT4)); },
              Fails("Ampere"));
  EXPECT_THAT([&] { attend(Kernel::kFlashAttention, heads.to(at::kFloat)); },
              Fails("fp16 and bf16"));
  EXPECT_THAT([&] { attend(Kernel::kFlashAttention, heads, at::kLong); }, Fails("int32"));
  EXPECT_THAT([&] { attend(Kernel::kFlashAttention, ones({64, 1, 9}, at::kHalf).slice(2, 1)); },
              Fails("aligned"));
  EXPECT_THAT([&] { attend(Kernel::kCudnnAttention, ones({64, 1, 8}, at::kHalf, kT4)); },
              Fails("Ampere"));
  EXPECT_THAT([&] { attend(Kernel::kEfficientAttention, ones({64, 1, 8}, at::kBFloat16, kT4)); },
              Fails("no kernel"));

  const auto in_fp8 = [](const Tensor& a, const Tensor& b) {
    const Tensor scale = ones({}, at::kFloat, a.device());
    at::_scaled_mm(a, b, scale, scale, {}, {}, at::kBFloat16);
  };
  const Tensor square = ones({16, 16}).to(at::kFloat8_e4m3fn);
  const Tensor on_t4 = square.cpu().to(kT4);
  EXPECT_THAT([&] { in_fp8(square, square); }, Fails("column-major"));
  EXPECT_THAT([&] { in_fp8(square, square.slice(0, 8).t()); }, Fails("divisible by 16"));
  EXPECT_THAT([&] { in_fp8(on_t4, on_t4.t()); }, Fails("8.9"));

  const Tensor bf16 = ones({8, 8}, at::kBFloat16, kT4);
  EXPECT_THAT([&] { ops::add_product(tuned_plan(at::kBFloat16), bf16.to(at::kFloat), bf16, bf16); },
              Fails("into fp32"));
}

TEST(Standin, CountsLaunchesBytesAndWaits) {
  const Tensor gate_up = ones({3, 64});
  const Counters kernel = cost_of([&] { ops::gated(tuned_plan(), gate_up, ops::Gate::kSilu); });
  EXPECT_THAT(std::tie(kernel.launches, kernel.bytes, kernel.waits),
              testing::FieldsAre(1, 3 * 96 * 4, 0));
  EXPECT_EQ(cost_of([&] { gate_up + gate_up.clone(); }).bytes, 5 * gate_up.nbytes());
  EXPECT_EQ(cost_of([&] { gate_up.sum().item<float>(); }).waits, 1);
  EXPECT_EQ(cost_of([&] { gate_up.nonzero(); }).waits, 1);
  EXPECT_EQ(cost_of([&] { at::ones({2}).to(test_device()); }).waits, 1);
  EXPECT_EQ(cost_of([&] { ops::send_together({std::vector{1, 2}}, test_device()); }).waits, 0);
}

TEST(TunedPath, ProductsSumInFp32) {
  const Tensor x = noise({8, 4096}, at::kBFloat16, 1);
  const Tensor exact = x.to(at::kFloat).mm(x.to(at::kFloat).t()).to(at::kBFloat16);
  const auto is_exact = [&] {
    return ops::product(tuned_plan(at::kBFloat16), x, x.t()).equal(exact);
  };
  EXPECT_TRUE(is_exact());
  at::globalContext().setAllowBF16ReductionCuBLAS(true);
  EXPECT_FALSE(is_exact()) << "the stand-in does not show the fault";
  at::globalContext().setAllowBF16ReductionCuBLAS(false);
}

TEST(TunedPath, AttentionDropoutTakesItsKernelAtAnyLength) {
  const auto launches_at = [](std::int64_t length) {
    const Tensor q = ones({length, 2, 8});
    const Tensor keys = ones({length}, at::kInt);
    const ops::AttentionOptions options{.dropout = ops::Dropout::at("x", 0.1)};
    return cost_of([&] {
             ops::attention(tuned_plan(), {q, q, q}, {{length}, {length}}, options, keys);
           })
        .launches;
  };
  for (const std::int64_t length : {9, 13, 23}) EXPECT_EQ(launches_at(length), launches_at(16));
}

TEST(TunedPath, AnOddVocabularyKeepsTheHeadsProductsAligned) {
  const auto unaligned_under = [](const KernelPlan& plan) {
    const ops::Weight weight{ones({57, 32}, at::kHalf), ones({57, 32})};
    const ops::Projection head{.weight = &weight, .is_head = true};
    const Tensor x = ones({16, 32}, at::kHalf).requires_grad_();
    return cost_of([&] {
             const Tensor logits = ops::linear(plan, x, head, {});
             logits.backward(logits.detach());
           })
        .unaligned_products;
  };
  EXPECT_EQ(unaligned_under(tuned_plan(at::kHalf)), 0);
  EXPECT_EQ(unaligned_under(plain_plan(at::kHalf)), 3);
}

TEST(TunedPath, AnFp8CastReadsAKernelsOutputOnce) {
  KernelPlan plan = tuned_plan(at::kBFloat16);
  plan.kernels.set(Kernel::kFp8);
  const Tensor activated = ops::gated(plan, ones({64, 256}, at::kBFloat16), ops::Gate::kSilu);
  const Tensor copy = activated.clone();
  const auto bytes_to_cast = [&](const Tensor& matrix) {
    return static_cast<double>(cost_of([&] { ops::to_fp8(plan, matrix, true, false); }).bytes) /
           matrix.numel();
  };
  EXPECT_NEAR(bytes_to_cast(activated), 3, 0.2);
  EXPECT_NEAR(bytes_to_cast(copy), 5, 0.2);
}

TEST(TunedPath, ExpertsCostTheSameLaunchesHoweverManyAndNeverWait) {
  const auto cost_with = [](const KernelPlan& plan, std::int64_t count, bool is_packed) {
    const auto trained = [](at::IntArrayRef shape) {
      return ops::Weight{ones(shape, at::kBFloat16), ones(shape)};
    };
    const ops::Weight weights[] = {trained({count * 96, 96}), trained({count * 96, 48})};
    const ops::Weight downs[] = {trained({count * 4, 96}), trained({count * 4, 48})};
    const ops::Weight bias = trained({1, count * 96});
    const ops::Weight up = trained({96, 4 * count});
    ops::PackedMatrix packed = {{ops::PackedRows::Format::kMxfp4, count * 96, 96}};
    packed[0].place_alone(test_device(), at::kBFloat16);
    const ops::Experts experts{
        count,
        ops::StackedProjection{is_packed ? nullptr : &weights[0], is_packed ? &packed : nullptr,
                               &bias, &downs[0], &up, 2},
        ops::StackedProjection{&weights[1], nullptr, &bias, &downs[1], &up, 2}};
    const Tensor x = ones({9, 96}, at::kBFloat16).requires_grad_();
    const Tensor logits = noise({9, count}, at::kBFloat16, 1).requires_grad_();
    return cost_of([&] {
      const ops::Routes routes = ops::route(plan, logits, {2, true, true});
      (ops::mix_experts(plan, x, routes, experts).sum() + routes.probabilities.sum()).backward();
    });
  };
  for (const KernelPlan& plan :
       {tuned_plan(at::kBFloat16), tuned_plan(at::kBFloat16, {Kernel::kCutlassProducts})}) {
    for (const bool is_packed : {false, true}) {
      const Counters many = cost_with(plan, 24, is_packed);
      EXPECT_EQ(many.launches, cost_with(plan, 2, is_packed).launches);
      EXPECT_EQ(many.waits, 0);
    }
  }
  EXPECT_GT(cost_with(plain_plan(at::kBFloat16), 2, false).waits, 0)
      << "the stand-in does not see the twin wait";
}

TEST(Standin, RefusesAGroupedProductThatWouldMakeTheHostWait) {
  const auto multiply = [](at::ScalarType dtype, at::Device device, std::int64_t depth) {
    at::_grouped_mm(ones({1, depth}, dtype, device), ones({1, depth, 8}, dtype, device),
                    ones({1}, at::kInt, device));
  };
  multiply(at::kBFloat16, test_device(), 8);
  EXPECT_THAT([&] { multiply(at::kHalf, test_device(), 8); }, Fails("host wait"));
  EXPECT_THAT([&] { multiply(at::kBFloat16, at::Device(at::kCUDA, 2), 8); }, Fails("host wait"));
  EXPECT_THAT([&] { multiply(at::kBFloat16, test_device(), 12); }, Fails("16 bytes"));
}

// A CPU's pieces would be sixteen and thirty-two times as many.
TEST(TunedPath, TheTwinsTakeLargePiecesAndNeverWait) {
  const auto costs_at = [](std::int64_t rows) {
    ops::PackedRows packed{ops::PackedRows::Format::kNf4, rows, 1024};
    packed.place_alone(test_device(), at::kFloat);
    const Tensor master = ones({rows * 1024});
    const Tensor one = ones({});
    const ops::Coded codes = ops::Coded::zeros(master.numel(), test_device());
    const ops::Trained trained{master, master, master.clone()};
    return cost_of([&] {
      packed.assign(plain_plan(), master, at::kFloat);
      ops::expand(plain_plan(), {packed}, at::kFloat);
      ops::adamw_8bit_(plain_plan(), trained, codes, codes, {0.9, 0.999, 1e-8, 0},
                       {one, one, one, one});
    });
  };
  costs_at(1);
  const Counters large = costs_at(2048);
  EXPECT_EQ(large.launches, costs_at(2).launches);
  EXPECT_EQ(large.waits, 0);
}

}  // namespace
}  // namespace hone::standin
