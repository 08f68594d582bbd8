#include "worker/ops/adamw.h"

#include "worker/ops/dispatch.h"

namespace hone::ops {
namespace {

bool suits_kernel(const Trained& trained) {
  return has_kernels(trained.master.device()) && trained.master.numel() > 0 &&
         trained.master.numel() % kernels::kPack == 0 &&
         trained.master.storage_offset() % kernels::kPack == 0;
}

bool has_copy(const Trained& trained) { return trained.working.scalar_type() != at::kFloat; }

void adamw_plain(const Trained& trained, const Tensor& mean, const Tensor& mean_square,
                 const AdamWSettings& settings, const UpdateScalars& scalars) {
  at::_fused_adamw_({trained.master}, {trained.gradient}, {mean}, {mean_square}, {},
                    {scalars.number}, scalars.rate, settings.beta1, settings.beta2,
                    settings.weight_decay, settings.epsilon,
                    /*amsgrad=*/false, /*maximize=*/false, scalars.divisor, scalars.skip);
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

Trained Trained::slice(std::int64_t begin, std::int64_t end) const {
  const auto part = [&](const Tensor& values) { return values.view(-1).slice(0, begin, end); };
  return {part(master), part(working), part(gradient)};
}

void adamw_(const Trained& trained, const Tensor& mean, const Tensor& mean_square,
            const AdamWSettings& settings, const UpdateScalars& scalars) {
  if (!suits_kernel(trained)) return adamw_plain(trained, mean, mean_square, settings, scalars);
  kernels::AdamW args = describe(trained, settings, scalars);
  args.mean = floats_of(mean);
  args.mean_square = floats_of(mean_square);
  launch(args, stream_of(mean));
}

void adamw_8bit_(const Trained& trained, const Coded& mean, const Coded& mean_square,
                 const AdamWSettings& settings, const UpdateScalars& scalars) {
  const Codebook& first = Codebook::of(Codebook::Kind::kSigned, trained.master.device());
  const Codebook& second = Codebook::of(Codebook::Kind::kUnsigned, trained.master.device());
  if (suits_kernel(trained)) {
    const auto moment = [](const Coded& coded, const Codebook& book) {
      return kernels::AdamW8Bit::Moment{coded.codes.data_ptr<std::uint8_t>(),
                                        floats_of(coded.scales), floats_of(book.values())};
    };
    return launch(kernels::AdamW8Bit{describe(trained, settings, scalars), moment(mean, first),
                                     moment(mean_square, second)},
                  stream_of(trained.master));
  }
  if (scalars.skip.item<float>() != 0) return void(trained.gradient.zero_());

  // In pieces, or the fp32 moments would take back what the codes save.
  constexpr std::int64_t kGroups = 256;
  for (std::int64_t group = 0; group < mean.scales.numel(); group += kGroups) {
    const Trained piece =
        trained.slice(group * kernels::kCodeGroup, (group + kGroups) * kernels::kCodeGroup);
    const std::array coded = {mean.slice(group, group + kGroups),
                              mean_square.slice(group, group + kGroups)};
    const std::array values = {first.decode(coded[0]), second.decode(coded[1])};
    const auto used = [&](const Tensor& moment) {
      return moment.view(-1).slice(0, 0, piece.master.numel());
    };
    adamw_plain(piece, used(values[0]), used(values[1]), settings, scalars);
    coded[0].assign(first.encode(values[0]));
    coded[1].assign(second.encode(values[1]));
  }
}

}  // namespace hone::ops
