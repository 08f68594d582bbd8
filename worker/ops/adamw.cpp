#include "worker/ops/adamw.h"

#include "worker/ops/dispatch.h"

namespace hone::ops {

Tensor sum_of_squares(const Tensors& buffers) {
  constexpr std::int64_t kMostBlocks = 1024;
  constexpr std::int64_t kPerBlock = std::int64_t{kernels::kThreads} * kernels::kPack;
  Tensors parts;
  for (const Tensor& buffer : buffers) {
    if (!has_kernels(buffer.device())) {
      const Tensor short_norms = at::linalg_vector_norm(buffer.view({-1, kAlignment}), 2, 1);
      parts.push_back(short_norms.to(at::kDouble).square().sum(0, true));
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

void adamw_(const AdamWBuffers& buffers, const AdamWSettings& settings,
            const UpdateScalars& scalars) {
  const bool has_copy = buffers.working.scalar_type() != at::kFloat;
  if (!has_kernels(buffers.master.device())) {
    at::_fused_adamw_({buffers.master}, {buffers.gradient}, {buffers.mean}, {buffers.mean_square},
                      {}, {scalars.number}, scalars.rate, settings.beta1, settings.beta2,
                      settings.weight_decay, settings.epsilon, /*amsgrad=*/false,
                      /*maximize=*/false, scalars.divisor, scalars.skip);
    if (has_copy) buffers.working.copy_(buffers.master);
    buffers.gradient.zero_();
    return;
  }
  launch(kernels::AdamW{.element = element_of(buffers.working),
                        .count = buffers.master.numel(),
                        .beta1 = settings.beta1,
                        .beta2 = settings.beta2,
                        .epsilon = static_cast<float>(settings.epsilon),
                        .weight_decay = static_cast<float>(settings.weight_decay),
                        .rate = floats_of(scalars.rate),
                        .divisor = floats_of(scalars.divisor),
                        .number = floats_of(scalars.number),
                        .skip = floats_of(scalars.skip),
                        .master = floats_of(buffers.master),
                        .gradient = floats_of(buffers.gradient),
                        .mean = floats_of(buffers.mean),
                        .mean_square = floats_of(buffers.mean_square),
                        .working = has_copy ? data_of(buffers.working) : nullptr},
         stream_of(buffers.master));
}

}  // namespace hone::ops
