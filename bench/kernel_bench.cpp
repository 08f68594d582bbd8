// Times each memory-bound operation at Llama 3.1 8B's widths, beside a plain copy on the same
// device. The bytes are the least that the operation must read and write.
#include <ATen/DeviceAccelerator.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/autograd.h>

#include "common/base/program.h"
#include "common/base/stopwatch.h"
#include "worker/ops/adamw.h"
#include "worker/ops/cross_entropy.h"
#include "worker/ops/dispatch.h"
#include "worker/ops/divergence.h"
#include "worker/ops/dropout.h"
#include "worker/ops/fp8.h"
#include "worker/ops/gate.h"
#include "worker/ops/nf4.h"
#include "worker/ops/norm.h"
#include "worker/ops/paged_attention.h"
#include "worker/ops/rope.h"
#include "worker/ops/sampling.h"
#include "worker/self_test/checks.h"

namespace hone::ops {
namespace {

constexpr std::int64_t kHidden = 4096;
constexpr std::int64_t kInner = 14336;
constexpr std::int64_t kVocabulary = 128256;
constexpr std::int64_t kHeads = 32;
constexpr std::int64_t kKvHeads = 8;
constexpr std::int64_t kHeadDim = 128;
constexpr int kRounds = 5;
constexpr int kCalls = 10;

class Bench {
 public:
  explicit Bench(std::int64_t rows)
      : rows_(rows), device_(at::hasCUDA() ? at::Device(at::kCUDA, 0) : at::Device(at::kCPU)) {
    plan_.kernels =
        self_test::abilities_of(device_).usable - arch::KernelSet{Kernel::kWideLora, Kernel::kFp8};
    const Tensor from = matrix(kInner).detach();
    const Tensor to = at::empty_like(from);
    copy_speed_ = 2.0 * from.nbytes() / seconds_of([&](int) { to.copy_(from); });
    fmt::print("A copy moves {:.0f} GB/s on {}. The target on a GPU is 80% of that.\n{}\n\n",
               copy_speed_ / 1e9, device_.str(), plan_.describe());
    fmt::print("| Operation | ms | GB/s | Of a copy |\n|---|---|---|---|\n");
  }

  void layers() const {
    const Tensor x = matrix(kHidden);
    const Tensor residual = matrix(kHidden);
    const Weight scale{x[0].detach(), at::zeros({kHidden}, device_)};
    for (const Weight* bias : {static_cast<const Weight*>(nullptr), &scale}) {
      both_ways(bias ? "residual + LayerNorm" : "residual + RMSNorm", x, 4, 4, [&] {
        const Normed normed = add_and_norm(plan_, x, residual, {&scale, bias, 1e-5});
        return Tensors{normed.out, normed.sum};
      });
    }

    const Tensor qkv = matrix((kHeads + 2 * kKvHeads) * kHeadDim);
    const Tensor angles = at::randn({rows_, kHeadDim / 2}, device_);
    const Weight head_scale{scale.value.slice(0, 0, kHeadDim), {}};
    for (const Weight* norm : {static_cast<const Weight*>(nullptr), &head_scale}) {
      both_ways(norm ? "head norms + RoPE" : "RoPE", qkv, 2, norm ? 2 + 5.0 / 6 : 2, [&] {
        const auto [q, k, v, no_gate] = split_and_rotate(
            plan_, qkv, {kHeads, kKvHeads, kHeadDim, norm, norm, 1e-6}, {angles, angles});
        return Tensors{q, k, v};
      });
    }

    const Tensor gate_up = matrix(2 * kInner);
    for (const auto& [name, form] : {std::pair("SwiGLU", Gate::kSilu),
                                     {"GeGLU", Gate::kGeluTanh},
                                     {"clamped SwiGLU", Gate::kClamped}})
      both_ways(name, gate_up, 1.5, 2.5, [&] { return Tensors{gated(plan_, gate_up, form)}; });
    const Tensor keys = at::arange(rows_, at::TensorOptions(device_).dtype(at::kInt));
    both_ways("dropout", x, 2, 2,
              [&] { return Tensors{dropout(plan_, x, Dropout::at("x", 0.1), keys)}; });
    // One read finds the scale, and another casts.
    KernelPlan in_fp8 = plan_;
    in_fp8.kernels = self_test::abilities_of(device_).usable;
    show("FP8 cast, both forms", 3.0 * x.nbytes(),
         seconds_of([&](int) { to_fp8(in_fp8, x.detach(), true, true); }));
  }

  void loss_and_update() const {
    const Tensor one = at::ones({}, device_);
    const Tensor logits = matrix(kVocabulary).detach();
    const Tensor labels = logits.new_zeros({rows_}, at::kInt);
    show("cross-entropy", 2.0 * logits.nbytes(),
         seconds_of([&](int) { cross_entropy_(plan_, logits, labels, 0, one); }));
    show("cross-entropy with a soft cap", 2.0 * logits.nbytes(),
         seconds_of([&](int) { cross_entropy_(plan_, logits, labels, 0, one, 30); }));
    const Tensor teacher = logits.clone();
    show("divergence from a teacher", 3.0 * logits.nbytes(),
         seconds_of([&](int) { divergence_(plan_, logits, teacher, {}, one, {}); }));

    const Tensor master = matrix(kInner).detach().flatten().to(at::kFloat);
    const Trained trained{master, master.to(at::kBFloat16), master.clone()};
    const Tensors moments = {master.clone(), master.square()};
    const std::array codes = {Coded::zeros(master.numel(), device_),
                              Coded::zeros(master.numel(), device_)};
    const Tensor zero = at::zeros_like(one);
    const AdamWSettings settings{0.9, 0.999, 1e-8, 0};
    const UpdateScalars scalars{zero, one, one, zero};
    show("gradient norm", master.nbytes(),
         seconds_of([&](int) { sum_of_squares(plan_, {master}); }));
    show("AdamW", 8.5 * master.nbytes(), seconds_of([&](int) {
           adamw_(plan_, trained, moments[0], moments[1], settings, scalars);
         }));
    show("8-bit AdamW", 5.5 * master.nbytes(), seconds_of([&](int) {
           adamw_8bit_(plan_, trained, codes[0], codes[1], settings, scalars);
         }));

    PackedRows rows{PackedRows::Format::kNested, rows_, kInner};
    const Tensor buffer = rows.place_alone(device_, at::kBFloat16);
    rows.assign(plan_, master, at::kBFloat16);
    show("NF4 to bf16", buffer.nbytes() + 2.0 * master.numel(),
         seconds_of([&](int) { expand(plan_, {rows}, at::kBFloat16); }));
  }

  // A token for each of up to 64 sequences of 2,048.
  void generation() const {
    constexpr std::int32_t kPages = 2048 / kPageTokens;
    const std::int64_t count = std::min<std::int64_t>(rows_, 64);
    const auto options = at::TensorOptions(device_).dtype(at::kBFloat16);
    const Tensor cache = at::randn({2, count * kPages * kPageTokens, kKvHeads, kHeadDim}, options);
    const Qkv qkv{at::randn({count, kHeads, kHeadDim}, options), cache[0], cache[1]};
    PagedSequences sequences;
    for (std::vector<std::int32_t> pages(kPages); sequences.size() < count;) {
      std::iota(pages.begin(), pages.end(), sequences.size() * kPages);
      sequences.add(1, kPages * kPageTokens, pages);
    }
    show("paged attention", cache.nbytes(),
         seconds_of([&](int) { paged_attention(plan_, qkv, sequences, {.scale = 0.1}); }));
    const Tensor logits = at::randn({count, kVocabulary}, device_);
    for (const auto& [name, top_p] : {std::pair("sampling", 1.0F), {"sampling with top_p", 0.9F}}) {
      const std::vector rules(count, SamplingRule{.temperature = 1, .top_p = top_p});
      show(name, logits.nbytes(), seconds_of([&](int) { sample(plan_, logits, rules); }));
    }
  }

 private:
  Tensor matrix(std::int64_t width) const {
    return at::randn({rows_, width}, at::TensorOptions(device_).dtype(at::kBFloat16))
        .requires_grad_();
  }

  void wait() const {
    if (!device_.is_cpu()) at::accelerator::synchronizeDevice(device_.index());
  }

  // The median over rounds of calls that are queued in a row. `prepare` is not timed.
  double seconds_of(const std::function<void(int)>& call,
                    const std::function<void(int)>& prepare = {}) const {
    std::array<double, kRounds> rounds{};
    for (double& seconds : rounds) {
      for (int index = 0; prepare && index < kCalls; ++index) prepare(index);
      wait();
      const Stopwatch watch;
      for (int index = 0; index < kCalls; ++index) call(index);
      wait();
      seconds = watch.seconds() / kCalls;
    }
    std::ranges::sort(rounds);
    return rounds[kRounds / 2];
  }

  // The traffic of each pass is given in multiples of the input's size.
  void both_ways(const std::string& name, const Tensor& input, double forward_traffic,
                 double backward_traffic, const std::function<Tensors()>& forward) const {
    show(name, forward_traffic * input.nbytes(), seconds_of([&](int) { forward(); }));
    Tensors d_outputs = forward();
    for (Tensor& output : d_outputs) output = output.detach();
    std::array<Tensors, kCalls> outputs;
    show(name + ", backward", backward_traffic * input.nbytes(),
         seconds_of([&](int index) { torch::autograd::grad(outputs[index], {input}, d_outputs); },
                    [&](int index) { outputs[index] = forward(); }));
  }

  void show(const std::string& name, double bytes, double seconds) const {
    fmt::print("| {} | {:.3f} | {:.0f} | {:.0f}% |\n", name, 1000 * seconds, bytes / seconds / 1e9,
               100 * bytes / seconds / copy_speed_);
  }

  std::int64_t rows_;
  at::Device device_;
  KernelPlan plan_{.is_cpu = device_.is_cpu(), .dtype = arch::Dtype::kBf16};
  double copy_speed_ = 0;
};

}  // namespace
}  // namespace hone::ops

int main(int argc, char** argv) {
  CLI::App app("Times the memory-bound operations beside a copy.", "kernel-bench");
  std::int64_t rows = 16384;
  app.add_option("--rows", rows, "The tokens in a pass")->check(CLI::PositiveNumber);
  return hone::run_program(app, argc, argv, [&] {
    const hone::ops::Bench bench(rows);
    bench.layers();
    bench.loss_and_update();
    bench.generation();
    return 0;
  });
}
