#include "worker/self_test/cases.h"

#include <torch/csrc/autograd/autograd.h>

#include "worker/kernels/kernels.h"
#include "worker/ops/adamw.h"
#include "worker/ops/cross_entropy.h"
#include "worker/ops/gate.h"
#include "worker/ops/linear.h"
#include "worker/ops/norm.h"
#include "worker/ops/product.h"
#include "worker/ops/random.h"
#include "worker/ops/rope.h"
#include "worker/self_test/attention_cases.h"
#include "worker/self_test/delta_net_cases.h"
#include "worker/self_test/expert_cases.h"
#include "worker/self_test/generation_cases.h"

namespace hone::self_test {
namespace {

using namespace ops;

// It keeps a product's outputs as large as its inputs.
double deviation_for(std::int64_t inputs) { return 1 / std::sqrt(inputs); }

Operation products(Trial& trial, Size size) {
  const Tensor x = trial.noise({size.rows, size.width});
  const Tensor weight = trial.noise({size.width, size.width}, deviation_for(size.width));
  const Tensor sum = trial.noise({size.width, size.width / 2}, 1, at::kFloat);
  return [=, plan = trial.plan()] {
    add_product(plan, sum, x.t(), x.slice(1, size.width / 2), 0.5);
    return Tensors{sum, product(plan, x, weight), product(plan, x, weight.t(), 1, weight[0])};
  };
}

Operation dropping(Trial& trial, Size size) {
  const Tensor x = trial.input({size.rows, size.width});
  const Tensor sum = trial.noise(x.sizes());
  const Tensor keys = trial.integers(size.rows, INT32_MAX);
  return [=, &trial] {
    const Dropout where = Dropout::at("site", 0.3);
    add_dropout(trial.plan(), sum, x.detach(), where, keys);
    Tensors results = trial.backward({dropout(trial.plan(), x, where, keys)});
    results.push_back(sum);
    return results;
  };
}

// Two modules' terms, with a gap between their columns.
LowRank low_rank(Trial& trial, std::int64_t width, double dropout) {
  constexpr std::int64_t kRank = 16;
  return {&trial.weight({2 * kRank, width}, deviation_for(width)),
          {{&trial.weight({width / 2, kRank}, deviation_for(kRank)), 0},
           {&trial.weight({width / 4, kRank}, deviation_for(kRank)), width - width / 4}},
          0.5,
          Dropout::at("x", dropout)};
}

Operation linear_layers(Trial& trial, Size size) {
  const Tensor x = trial.input({size.rows, size.width});
  const Tensor keys = trial.integers(size.rows, INT32_MAX);
  const Weight& table = trial.weight({size.width, size.width}, deviation_for(size.width));
  const Tensor ids = trial.integers(size.rows, size.width);
  const Projection projection{
      &table, &trial.weight({size.width}), {low_rank(trial, size.width, 0.25 * size.form)}};
  return [=, &trial, &table] {
    return trial.backward(
        {linear(trial.plan(), x, projection, keys), embedding(trial.plan(), ids, table, 5)});
  };
}

Operation odd_head(Trial& trial, Size size) {
  const Tensor x = trial.input({size.rows, size.width});
  const std::int64_t vocabulary = size.width + 1 + 4 * size.form;
  const Projection projection{
      .weight = &trial.weight({vocabulary, size.width}, deviation_for(size.width)),
      .bias = size.form == 1 ? &trial.weight({1, vocabulary}) : nullptr,
      .is_head = true};
  return [=, &trial] { return trial.backward({linear(trial.plan(), x, projection, {})}); };
}

// With a residual, without, and with Gemma's offset.
template <bool kHasBias>
Operation norm(Trial& trial, Size size) {
  const Tensor x = trial.input({size.rows, size.width});
  const Tensor residual = size.form == 0 ? trial.input(x.sizes()) : Tensor();
  const Norm weights{&trial.weight({size.width}), kHasBias ? &trial.weight({size.width}) : nullptr,
                     1e-2, size.form == 2 ? 1.0 : 0.0};
  return [=, &trial] {
    const Normed normed = add_and_norm(trial.plan(), x, residual, weights);
    return trial.backward({normed.out, normed.sum});
  };
}

// Heads of 128, or of the whole width where that is less.
HeadLayout heads_for(std::int64_t width) {
  const std::int64_t head_dim = std::min<std::int64_t>(width, 128);
  const std::int64_t kv_heads = std::max<std::int64_t>(width / head_dim / 4, 1);
  return {(width > head_dim ? 4 : 3) * kv_heads, kv_heads, head_dim};
}

struct HeadForm {
  // How many quarters of a head turn, to the next whole pack.
  std::int64_t quarters = 4;
  bool has_norms = true;
  bool has_keys = true;
  double norm_offset = 0;
  bool norms_values = false;
  bool values_are_keys = false;
  bool has_gate = false;
};

constexpr std::array kHeadForms = {
    HeadForm{.has_norms = false},                                 // Llama
    HeadForm{},                                                   // Qwen3
    HeadForm{.quarters = 3, .has_norms = false},                  // Phi-4-mini
    HeadForm{.quarters = 1, .norm_offset = 1, .has_gate = true},  // Qwen3.5
    HeadForm{.norms_values = true},                               // Gemma 4
    HeadForm{.norms_values = true, .values_are_keys = true},      // Its global layers
    HeadForm{.has_keys = false},                                  // Those that share keys
};

Operation rope(Trial& trial, Size size) {
  const HeadForm form = kHeadForms.at(size.form);
  const HeadLayout usual = heads_for(size.width);
  const HeadLayout layout{
      .heads = usual.heads,
      .kv_heads = form.has_keys ? usual.kv_heads : 0,
      .head_dim = usual.head_dim,
      .q_norm = form.has_norms ? &trial.weight({usual.head_dim}) : nullptr,
      .k_norm = form.has_norms && form.has_keys ? &trial.weight({usual.head_dim}) : nullptr,
      .epsilon = 1e-2,
      .norm_offset = form.norm_offset,
      .norms_values = form.norms_values,
      .values_are_keys = form.values_are_keys,
      .has_gate = form.has_gate};
  const Tensor qkv = trial.input({size.rows, projection_width(layout)});
  const std::int64_t packs = (layout.head_dim / (2L * kernels::kPack) * form.quarters + 3) / 4;
  const Tensor turns = trial.noise({size.rows, packs * kernels::kPack}, 1, at::kFloat);
  const Angles angles{turns.cos(), turns.sin()};
  return [=, &trial] {
    const auto [q, k, v, gate] = split_and_rotate(trial.plan(), qkv, layout, angles);
    Tensors outputs = {q, k, v, gate};
    std::erase_if(outputs, std::not_fn(&Tensor::defined));
    return trial.backward(outputs);
  };
}

// Each Gate in its order, and then the sigmoid, on rows with a stride.
Operation gate(Trial& trial, Size size) {
  const Tensor both = trial.input({size.rows, 2 * size.width}, 8);
  return [=, &trial] {
    if (size.form <= static_cast<int>(Gate::kClamped))
      return trial.backward({gated(trial.plan(), both, static_cast<Gate>(size.form))});
    const Tensors halves = both.chunk(2, 1);
    return trial.backward({sigmoid_gated(trial.plan(), halves[0], halves[1])});
  };
}

// The vocabulary is whole packs, or odd, or odd in rows that are aligned. Then the last two again,
// with a soft cap.
Operation loss(Trial& trial, Size size) {
  const std::int64_t vocabulary = 8 * size.width - (size.form == 0 ? 0 : 3);
  const bool is_aligned = size.form % 2 == 0;
  const Tensor logits =
      trial.noise({size.rows, is_aligned ? 8 * size.width : vocabulary}, 3).slice(1, 0, vocabulary);
  const Tensor labels = trial.integers(size.rows, vocabulary);
  labels[0].fill_(vocabulary - 1);
  const Tensor scale = at::full({}, 3.0, trial.device());
  const double soft_cap = size.form > 2 ? 8 : 0;
  const ops::RowExtras extras =
      size.form % 2 == 0
          ? ops::RowExtras()
          : ops::RowExtras{trial.noise({size.rows}, 1, at::kFloat),
                           trial.noise({size.rows, kernels::kLabelFigures}, 1, at::kFloat)};
  return [=, plan = trial.plan()] {
    Tensors results = {
        cross_entropy_(plan, logits, labels, 0.1 * size.form, scale, soft_cap, extras), logits};
    if (extras.figures.defined()) results.push_back(extras.figures);
    return results;
  };
}

Operation gradient_norm(Trial& trial, Size size) {
  const std::int64_t count = (size.rows * size.width / kAlignment + 1) * kAlignment;
  const Tensors buffers = {trial.noise({count}, 1, at::kFloat),
                           trial.noise({kAlignment}, 1, at::kFloat)};
  return [=, plan = trial.plan()] { return Tensors{sum_of_squares(plan, buffers).to(at::kFloat)}; };
}

// An update, one that is skipped, and a late one. The weights are small, so that their change
// shows.
template <bool kIn8Bits>
Operation update(Trial& trial, Size size) {
  const std::int64_t count = size.rows * size.width;
  const Tensor master = trial.noise({count}, 0.1, at::kFloat);
  const Trained trained{master, master.to(trial.dtype()), trial.noise({count}, 1, at::kFloat)};
  const Tensors gradients = trial.noise({3, count}, 1, at::kFloat).unbind();
  const Tensors moments = {trial.noise({count}, 0, at::kFloat),
                           trial.noise({count}, 0, at::kFloat)};
  const std::array codes = {Coded::zeros(count, trial.device()),
                            Coded::zeros(count, trial.device())};
  const auto scalar = [&](double value) { return at::full({}, value, trial.device()); };
  std::vector<UpdateScalars> steps = {{scalar(0.5), scalar(4), scalar(1), scalar(0)}};
  if (size.form == 1) {
    steps.push_back({scalar(0.5), scalar(4), scalar(2), scalar(1)});
    steps.push_back({scalar(0.05), scalar(4), scalar(50), scalar(0)});
  }
  return [=, plan = trial.plan()] {
    const AdamWSettings settings{0.9, 0.999, 1e-3, 0.1};
    for (std::size_t step = 0; step < steps.size(); ++step) {
      if (step > 0) trained.gradient.copy_(gradients[step]);
      if (kIn8Bits) {
        adamw_8bit_(plan, trained, codes[0], codes[1], settings, steps[step]);
      } else {
        adamw_(plan, trained, moments[0], moments[1], settings, steps[step]);
      }
    }
    return Tensors{master, trained.working, trained.gradient,
                   kIn8Bits ? codes[0].scales : moments[0],
                   kIn8Bits ? codes[1].scales : moments[1]};
  };
}

// Random codes, since a device and the host need not round a tie alike.
Operation four_bits(Trial& trial, Size size) {
  PackedRows rows{size.form == 0 ? PackedRows::Format::kNested : PackedRows::Format::kNf4,
                  4 * size.rows, size.width};
  rows.place_alone(trial.device(), trial.dtype());
  for (const Tensor& codes : {rows.values, rows.nested_scales.codes}) {
    if (codes.defined())
      codes.view(-1).view(at::kInt).copy_(trial.integers(codes.numel() / 4, INT32_MAX) * 3);
  }
  for (const Tensor& scales : {rows.block_scales, rows.nested_scales.scales, rows.offset}) {
    if (scales.defined()) scales.copy_(trial.noise(scales.sizes(), 1, at::kFloat));
  }
  return [=, &trial] {
    return Tensors{expand(trial.plan(), {rows}, trial.dtype()),
                   expand_rows(trial.plan(), rows, rows.rows - 4, 4, trial.dtype())};
  };
}

// A cast that takes its maxima from the kernel before it must equal one that finds them itself.
Operation fp8_maxima(Trial& trial, Size size) {
  const Tensor x = trial.input({size.rows, 6 * size.width});
  const Norm weights{&trial.weight({x.size(1)}), nullptr, 1e-2};
  const Tensor turns = trial.noise({size.rows, 8}, 1, at::kFloat);
  const std::int64_t heads = size.width / 8;
  return [=, plan = trial.plan()] {
    const auto [q, k, v, no_gate] = split_and_rotate(plan, x, {heads, heads, 16}, {turns, turns});
    const Tensor normed = add_and_norm(plan, x, {}, weights).out;
    const Tensor activated = gated(plan, x, Gate::kSilu);
    Tensors written = {normed, activated};
    for (const Tensors& outputs : {Tensors{q, k, v}, Tensors{normed}, Tensors{activated}})
      written.push_back(torch::autograd::grad(outputs, {x}, outputs).front());
    const auto cast = [&](const Tensor& matrix) {
      return to_fp8(plan, matrix.detach(), true, false).straight.values.to(at::kFloat);
    };
    for (Tensor& matrix : written) matrix = cast(matrix) - cast(matrix.clone()) + 1;
    return written;
  };
}

Operation fp8_products(Trial& trial, Size size) {
  if (size.form == 1) return fp8_maxima(trial, size);
  const Tensor x = trial.input({size.rows, size.width});
  const Projection projection{
      .weight = &trial.weight({size.width + 16, size.width}, deviation_for(size.width)),
      .bias = &trial.weight({size.width + 16}),
      .in_fp8 = true};
  return [=, &trial] { return trial.backward({linear(trial.plan(), x, projection, {})}); };
}

// Between two norms, which leave room after the rows that they write; or alone, so that it copies.
Operation lora(Trial& trial, Size size) {
  const Tensor x = trial.input({size.rows, size.width});
  const Norm weights{&trial.weight({size.width}), nullptr, 1e-2};
  const Tensor matrix = trial.noise({size.width, size.width}, deviation_for(size.width));
  const Projection projection{.weight = &trial.frozen(matrix, trial.plan().margin),
                              .low_rank = {low_rank(trial, size.width, 0)}};
  return [=, &trial] {
    const auto normed = [&](const Tensor& rows) {
      return size.form == 0 ? add_and_norm(trial.plan(), rows, {}, weights).out : rows;
    };
    return trial.backward({normed(linear(trial.plan(), normed(x), projection, {}))});
  };
}

}  // namespace

Case case_of(Kernel kernel) {
  using enum Kernel;
  switch (kernel) {
    case kFp32Sums:
    case kNativeBf16:
    case kOneDnnProducts:
      return {products, 1};
    case kDropout:
      return {dropping, 1};
    case kLinear:
      return {linear_layers, 2};
    case kAlignedHead:
      return {odd_head, 2};
    case kRmsNorm:
      return {norm<false>, 3};
    case kLayerNorm:
      return {norm<true>, 3};
    case kRope:
      return {rope, kHeadForms.size()};
    case kSwiglu:
      return {gate, 4};
    case kCrossEntropy:
      return {loss, 5};
    case kGradientNorm:
      return {gradient_norm, 1};
    case kAdamW:
      return {update<false>, 2};
    case kAdamW8Bit:
      return {update<true>, 2, 1e-2};
    case kNf4:
      return {four_bits, 2};
    case kFp8:
      return {fp8_products, 2};
    case kCpuAttention:
    case kEfficientAttention:
    case kFlashAttention:
    case kCudnnAttention:
    case kTiledAttention:
    case kSharedPrefixes:
      return attention_case(kernel);
    case kWideLora:
      return {lora, 2};
    case kDeltaRule:
      return delta_net_case();
    case kRouting:
      return routing_case();
    case kMxfp4:
      return mxfp4_case();
    case kGroupedProducts:
    case kCutlassProducts:
      return experts_case();
    case kDivergence:
      return divergence_case();
    case kThinProducts:
      return thin_products_case();
    case kPagedAttention:
      return paged_attention_case();
    case kSampling:
      return sampling_case();
  }
  TORCH_CHECK(false, "a kernel has no case");
}

}  // namespace hone::self_test
