#include "worker/ops/adamw.h"

#include "worker/ops/dispatch.h"

namespace hone::ops {
namespace {

bool suits_kernel(const Trained& trained) {
  return trained.master.numel() > 0 && trained.master.numel() % kernels::kPack == 0 &&
         trained.master.storage_offset() % kernels::kPack == 0;
}

bool has_copy(const Trained& trained) { return trained.working.scalar_type() != at::kFloat; }

// ATen's fused update is left to the CPU: on a GPU it rounds the betas to fp32, and not every
// device has it with a divisor and a skip.
void update_by_definition(const Trained& trained, const Tensor& mean, const Tensor& mean_square,
                          const AdamWSettings& settings, const UpdateScalars& scalars) {
  const auto correction = [&](double beta) { return -(scalars.number * std::log(beta)).expm1(); };
  const Tensor skips = scalars.skip.ne(0);
  const auto set = [&](const Tensor& old, const Tensor& next) {
    old.copy_(at::where(skips, old, next));
  };
  const Tensor gradient = trained.gradient / scalars.divisor;
  set(mean, mean.lerp(gradient, 1 - settings.beta1));
  set(mean_square, mean_square.lerp(gradient.square(), 1 - settings.beta2));
  const Tensor spread = (mean_square / correction(settings.beta2)).sqrt_().add_(settings.epsilon);
  const Tensor change =
      (mean / correction(settings.beta1)).div_(spread).add_(trained.master, settings.weight_decay);
  set(trained.master, trained.master - change.mul_(scalars.rate));
}

void adamw_plain(const KernelPlan& plan, const Trained& trained, const Tensor& mean,
                 const Tensor& mean_square, const AdamWSettings& settings,
                 const UpdateScalars& scalars) {
  if (plan.is_cpu) {
    at::_fused_adamw_({trained.master}, {trained.gradient}, {mean}, {mean_square}, {},
                      {scalars.number}, scalars.rate, settings.beta1, settings.beta2,
                      settings.weight_decay, settings.epsilon,
                      /*amsgrad=*/false, /*maximize=*/false, scalars.divisor, scalars.skip);
  } else {
    for (std::int64_t begin = 0; begin < mean.numel(); begin += plan.piece_values()) {
      const std::int64_t end = begin + plan.piece_values();
      update_by_definition(trained.slice(begin, end), mean.view(-1).slice(0, begin, end),
                           mean_square.view(-1).slice(0, begin, end), settings, scalars);
    }
  }
  if (has_copy(trained)) trained.working.copy_(trained.master);
  trained.gradient.zero_();
}

// Without the moments.
kernels::AdamW describe(const Trained& trained, const AdamWSettings& settings,
                        const UpdateScalars& scalars) {
  return {.element = element_of(trained.working),
          .count = trained.master.numel(),
          .beta1 = settings.beta1,
          .beta2 = settings.beta2,
          .epsilon = static_cast<float>(settings.epsilon),
          .weight_decay = static_cast<float>(settings.weight_decay),
          .rate = floats_of(scalars.rate),
          .divisor = floats_of(scalars.divisor),
          .number = floats_of(scalars.number),
          .skip = floats_of(scalars.skip),
          .master = floats_of(trained.master),
          .gradient = floats_of(trained.gradient),
          .working = has_copy(trained) ? data_of(trained.working) : nullptr};
}

}  // namespace

Tensor sum_of_squares(const KernelPlan& plan, const Tensors& buffers) {
  constexpr std::int64_t kMostBlocks = 1024;
  constexpr std::int64_t kPerBlock = std::int64_t{kernels::kThreads} * kernels::kPack;
  Tensors parts;
  for (const Tensor& buffer : buffers) {
    if (!plan.has(Kernel::kGradientNorm)) {
      const Tensor short_norms = at::linalg_vector_norm(buffer.view({-1, kAlignment}), 2, 1);
      parts.push_back(short_norms.to(sum_dtype(plan)).square().sum(0, true));
      continue;
    }
    const std::int64_t blocks = std::min(buffer.numel() / kPerBlock + 1, kMostBlocks);
    parts.push_back(at::empty({blocks}, buffer.options().dtype(at::kDouble)));
    launch(kernels::SumOfSquares{.count = buffer.numel(),
                                 .blocks = static_cast<int>(blocks),
                                 .values = floats_of(buffer),
                                 .parts = parts.back().data_ptr<double>()},
           stream_of(buffer));
  }
  return at::cat(parts).sum();
}

Trained Trained::slice(std::int64_t begin, std::int64_t end) const {
  const auto part = [&](const Tensor& values) { return values.view(-1).slice(0, begin, end); };
  return {part(master), part(working), part(gradient)};
}

void adamw_(const KernelPlan& plan, const Trained& trained, const Tensor& mean,
            const Tensor& mean_square, const AdamWSettings& settings,
            const UpdateScalars& scalars) {
  if (!plan.has(Kernel::kAdamW) || !suits_kernel(trained))
    return adamw_plain(plan, trained, mean, mean_square, settings, scalars);
  kernels::AdamW args = describe(trained, settings, scalars);
  args.mean = floats_of(mean);
  args.mean_square = floats_of(mean_square);
  launch(args, stream_of(mean));
}

void adamw_8bit_(const KernelPlan& plan, const Trained& trained, const Coded& mean,
                 const Coded& mean_square, const AdamWSettings& settings,
                 const UpdateScalars& scalars) {
  const Codebook& first = Codebook::of(Codebook::Kind::kSigned, trained.master.device());
  const Codebook& second = Codebook::of(Codebook::Kind::kUnsigned, trained.master.device());
  if (plan.has(Kernel::kAdamW8Bit) && suits_kernel(trained)) {
    const auto moment = [](const Coded& coded, const Codebook& book) {
      return kernels::AdamW8Bit::Moment{coded.codes.data_ptr<std::uint8_t>(),
                                        floats_of(coded.scales), floats_of(book.values())};
    };
    return launch(kernels::AdamW8Bit{describe(trained, settings, scalars), moment(mean, first),
                                     moment(mean_square, second)},
                  stream_of(trained.master));
  }
  const Tensor skips = scalars.skip.ne(0);
  const auto set = [&](const Coded& old, const Coded& next) {
    old.assign(
        {at::where(skips, old.codes, next.codes), at::where(skips, old.scales, next.scales)});
  };

  // In pieces, or the fp32 moments would take back what the codes save.
  const std::int64_t groups = plan.piece_values() / kernels::kCodeGroup;
  for (std::int64_t group = 0; group < mean.scales.numel(); group += groups) {
    const Trained piece =
        trained.slice(group * kernels::kCodeGroup, (group + groups) * kernels::kCodeGroup);
    const std::array coded = {mean.slice(group, group + groups),
                              mean_square.slice(group, group + groups)};
    const std::array values = {first.decode(coded[0]), second.decode(coded[1])};
    const auto used = [&](const Tensor& moment) {
      return moment.view(-1).slice(0, 0, piece.master.numel());
    };
    adamw_plain(plan, piece, used(values[0]), used(values[1]), settings, scalars);
    set(coded[0], first.encode(values[0]));
    set(coded[1], second.encode(values[1]));
  }
}

}  // namespace hone::ops
