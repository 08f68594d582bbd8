#include "worker/model/vision/maps.h"

#include "worker/ops/off_device.h"
#include "worker/ops/transfer.h"

namespace hone::models {
namespace {

// [to, from]: what each new place takes of each old one.
Tensor interpolation_weights(std::int64_t from, std::int64_t to, Interpolation interpolation,
                             at::Device device) {
  Tensor weights;
  {
    const ops::OffDevice on_the_host;
    const Tensor each = at::eye(from).view({1, from, from, 1});
    const Tensor scaled =
        interpolation == Interpolation::kBicubic
            ? at::upsample_bicubic2d(each, {to, 1}, /*align_corners=*/false)
            : at::upsample_bilinear2d(each, {to, 1},
                                      interpolation == Interpolation::kBilinearByCorners);
    weights =
        ops::host_buffer({to, from}, at::kFloat, device).copy_(scaled.reshape({from, to}).t());
  }
  return weights.to(device, /*non_blocking=*/true);
}

}  // namespace

Tensor resized(const Tensor& maps, arch::ImageSize size, Interpolation interpolation) {
  const std::int64_t tiles = maps.size(0);
  if (size == arch::ImageSize{maps.size(1), maps.size(2)}) return maps;
  const Tensor down =
      interpolation_weights(maps.size(1), size.height, interpolation, maps.device());
  const Tensor across =
      interpolation_weights(maps.size(2), size.width, interpolation, maps.device());
  const Tensor rows = at::bmm(down.expand({tiles, -1, -1}), maps.to(at::kFloat).flatten(2));
  return at::bmm(across.expand({tiles * size.height, -1, -1}),
                 rows.view({tiles * size.height, maps.size(2), -1}))
      .view({tiles, size.height, size.width, -1})
      .to(maps.scalar_type());
}

Tensor by_cell(const Tensor& maps, std::int64_t side) {
  return maps.unflatten(2, {-1, side})
      .unflatten(1, {-1, side})
      .transpose(2, 3)
      .reshape({-1, side * side, maps.size(3)});
}

}  // namespace hone::models
