#include "worker/ops/codebook.h"

#include <map>
#include <mutex>

#include "worker/kernels/kernels.h"

namespace hone::ops {
namespace {

// From the QLoRA paper.
Tensor nf4_values() {
  return at::tensor(
      {-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
       -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
       0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
       0.7229568362236023, 1.0},
      at::kFloat);
}

// 0, 1, and seven decades that are each cut evenly, into twice as many parts as the one below.
Tensor dynamic_values(bool is_signed) {
  Tensors parts = {at::tensor({0.0, 1.0}, at::kFloat)};
  for (int decade = 0; decade < 7; ++decade) {
    const Tensor edges = at::linspace(0.1, 1, ((is_signed ? 1 : 2) << decade) + 1, at::kFloat);
    parts.push_back((edges.slice(0, 0, -1) + edges.slice(0, 1)) / 2 * std::pow(10.0, decade - 6));
    if (is_signed) parts.push_back(-parts.back());
  }
  return std::get<0>(at::cat(parts).sort());
}

Tensor look_up(const Tensor& table, const Tensor& indices) {
  return table.index_select(0, indices.reshape(-1).to(at::kInt)).view(indices.sizes());
}

}  // namespace

Coded Coded::zeros(std::int64_t count, at::Device device) {
  const std::int64_t groups = (count + kernels::kCodeGroup - 1) / kernels::kCodeGroup;
  return {at::zeros({groups, kernels::kCodeGroup}, at::TensorOptions(device).dtype(at::kByte)),
          at::zeros({groups}, device)};
}

const Codebook& Codebook::of(Kind kind, at::Device device) {
  static std::mutex mutex;
  // Never destroyed, as the device may be gone by then.
  static auto& books = *new std::map<std::pair<Kind, std::string>, Codebook>();
  const std::scoped_lock lock(mutex);
  const std::pair key(kind, device.str());
  if (!books.contains(key))
    books.emplace(
        key, Codebook(kind == Kind::kNf4 ? nf4_values() : dynamic_values(kind == Kind::kSigned),
                      device));
  return books.at(key);
}

Codebook::Codebook(const Tensor& values, at::Device device) : values_(values.to(device)) {
  const Tensor bounds = (values.slice(0, 0, -1) + values.slice(0, 1)) / 2;
  const Tensor high = at::arange(-0x8000, 0x8000, at::kInt) * 0x10000;
  const Tensor least = at::where(high < 0, high + 0xffff, high).view(at::kFloat);
  first_guesses_ = at::bucketize(least, bounds, /*out_int32=*/true).to(device, at::kByte);
  bounds_ = at::constant_pad_nd(bounds, {0, 1}, INFINITY).to(device);
}

Coded Codebook::encode(const Tensor& groups) const {
  const Tensor scales = groups.abs().amax(1);
  const Tensor scaled = (groups * scales.clamp_min(1e-38).reciprocal().unsqueeze(1)).contiguous();
  const Tensor guesses =
      look_up(first_guesses_, scaled.view(at::kInt).bitwise_right_shift(16).add_(0x8000));
  return {guesses + scaled.gt(look_up(bounds_, guesses)).view(at::kByte), scales};
}

Tensor Codebook::decode(const Coded& coded) const {
  return look_up(values_, coded.codes).mul_(coded.scales.unsqueeze(1));
}

}  // namespace hone::ops
