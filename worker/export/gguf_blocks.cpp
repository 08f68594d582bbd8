#include "worker/export/gguf_blocks.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>

#include "worker/export/merged_weights.h"

namespace hone::exports {
namespace {

using at::Tensor;
using Values = std::span<const float>;
using Bytes = std::span<std::uint8_t>;

// The nearest code from `low` to `high`; any does if the scale is 0.
int code_of(float value, float scale, int low, int high) {
  return scale == 0 ? 0 : static_cast<int>(std::rint(std::clamp<float>(value / scale, low, high)));
}

// Returns what the reader will get.
float put_half(float value, Bytes to) {
  const c10::Half half(value);
  std::memcpy(to.data(), &half, sizeof half);
  return half;
}

float extreme_of(Values values) {
  return std::ranges::max(values, {}, [](float value) { return std::abs(value); });
}

// values = scale * code - offset
struct Fit {
  float scale = 0;
  float offset = 0;
};

// For codes from 0 to 15, and an offset that is not negative. It tries ranges about that of the
// values, fits a line through the codes of each, and keeps the closest. Larger values count more.
Fit fit_with_offset(Values values) {
  const float low = std::min(std::ranges::min(values), 0.0F);
  const float range = std::ranges::max(values) - low;
  double squares = 0;
  for (const float value : values) squares += value * value;
  const double typical = std::sqrt(squares / static_cast<double>(values.size()));
  Fit best{range / 15, -low};
  double least = INFINITY;
  for (int tenths = 140; tenths <= 160 && range > 0; ++tenths) {
    double w = 0, c = 0, cc = 0, v = 0, cv = 0;
    for (const float value : values) {
      const double weight = typical + std::abs(value);
      const double code = code_of(value - low, range * 10 / static_cast<float>(tenths), 0, 15);
      w += weight, c += weight * code, cc += weight * code * code, v += weight * value,
          cv += weight * code * value;
    }
    const double determinant = w * cc - c * c;
    if (determinant <= 0) continue;
    const double start = std::min((cc * v - c * cv) / determinant, 0.0);
    const double scale = (cv - start * c) / cc;
    // Without the sum of the values' own squares, which is the same for all.
    const double error =
        scale * scale * cc + start * start * w + 2 * (scale * start * c - scale * cv - start * v);
    if (error >= least) continue;
    least = error;
    best = {static_cast<float>(scale), static_cast<float>(-start)};
  }
  return best;
}

// The same for codes from -32 to 31, without an offset.
float fit_about_zero(Values values) {
  const float extreme = extreme_of(values);
  float best = 0;
  double most = 0;
  for (int tenths = 311; tenths <= 329; ++tenths) {
    double cc = 0, cv = 0;
    for (const float value : values) {
      const double code = code_of(value, -extreme * 10 / static_cast<float>(tenths), -32, 31);
      cc += code * code, cv += code * value;
    }
    if (cc == 0 || cv * cv / cc <= most) continue;
    most = cv * cv / cc;
    best = static_cast<float>(cv / cc);
  }
  return best;
}

// An f16 scale, the fifth bits, and then the low four of each value and of the one 16 later.
void encode_q5(Values values, Bytes block) {
  const float scale = put_half(extreme_of(values) / -16, block);
  for (std::size_t at = 0; at < values.size(); ++at) {
    const int code = code_of(values[at], scale, -16, 15) + 16;
    block[2 + at / 8] |= (code >> 4) << (at % 8);
    block[6 + at % 16] |= (code & 15) << (at / 16 * 4);
  }
}

// Two f16 units, eight scales and eight offsets of six bits in those, and four bits for each value.
// Each run of 32 values has a scale and an offset, and shares its bytes with its neighbour.
void encode_q4k(Values values, Bytes block) {
  std::array<Fit, 8> fits;
  for (std::size_t run = 0; run < fits.size(); ++run)
    fits[run] = fit_with_offset(values.subspan(32 * run, 32));
  const float scale_unit = put_half(std::ranges::max(fits, {}, &Fit::scale).scale / 63, block);
  const float offset_unit =
      put_half(std::ranges::max(fits, {}, &Fit::offset).offset / 63, block.subspan(2));
  const Bytes packed = block.subspan(4, 12);
  for (std::size_t run = 0; run < fits.size(); ++run) {
    const int scale = code_of(fits[run].scale, scale_unit, 0, 63);
    const int offset = code_of(fits[run].offset, offset_unit, 0, 63);
    if (run < 4) {
      packed[run] = scale;
      packed[run + 4] = offset;
    } else {
      packed[run + 4] = (scale & 15) | (offset & 15) << 4;
      packed[run - 4] |= (scale >> 4) << 6;
      packed[run] |= (offset >> 4) << 6;
    }
    for (std::size_t at = 0; at < 32; ++at) {
      const int code = code_of(values[32 * run + at] + offset_unit * static_cast<float>(offset),
                               scale_unit * static_cast<float>(scale), 0, 15);
      block[16 + run / 2 * 32 + at] |= code << (run % 2 * 4);
    }
  }
}

// The low four bits of each value, the high two, a byte for the scale of each run of 16, and an
// f16 unit. The bits of each half of the block are woven together from its four quarters.
void encode_q6k(Values values, Bytes block) {
  std::array<float, 16> scales{};
  for (std::size_t run = 0; run < scales.size(); ++run)
    scales[run] = fit_about_zero(values.subspan(16 * run, 16));
  const float unit = put_half(extreme_of(scales) / -128, block.subspan(208));
  for (std::size_t at = 0; at < values.size(); ++at) {
    const int scale = code_of(scales[at / 16], unit, -128, 127);
    block[192 + at / 16] = static_cast<std::uint8_t>(scale);
    const int code = code_of(values[at], unit * static_cast<float>(scale), -32, 31) + 32;
    const std::size_t half = at / 128;
    const std::size_t quarter = at % 128 / 32;
    block[64 * half + at % 64] |= (code & 15) << (quarter / 2 * 4);
    block[128 + 32 * half + at % 32] |= (code >> 4) << (2 * quarter);
  }
}

Tensor in_blocks(const Tensor& values, GgufType type, void (*encode_block)(Values, Bytes),
                 const std::string& name) {
  // No unit is then too large for f16.
  rounded(values, at::kHalf, name);
  const Tensor exact = values.to(at::kFloat).contiguous();
  const GgufBlock block = block_of(type);
  Tensor bytes = at::zeros({exact.numel() / block.values, block.bytes}, at::kByte);
  const Values from(exact.const_data_ptr<float>(), exact.numel());
  const Bytes to(bytes.data_ptr<std::uint8_t>(), bytes.numel());
  at::parallel_for(0, bytes.size(0), 16, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t at = first; at < end; ++at)
      encode_block(from.subspan(at * block.values, block.values),
                   to.subspan(at * block.bytes, block.bytes));
  });
  return bytes;
}

// A block is an f16 scale, and then a byte for each value, with halves rounded away from 0.
Tensor in_q8(const Tensor& values, const std::string& name) {
  const Tensor blocks =
      rounded(values, at::kFloat, name).view({-1, block_of(GgufType::kQ8).values});
  const Tensor scales = blocks.abs().amax(1, true) / 127;
  const Tensor scaled = blocks * scales.reciprocal().masked_fill_(scales == 0, 0);
  const Tensor codes = scaled.trunc() + (2 * scaled.frac()).trunc();
  return at::cat({rounded(scales, at::kHalf, name).view(at::kChar), codes.to(at::kChar)}, 1);
}

}  // namespace

GgufBlock block_of(GgufType type) {
  switch (type) {
    case GgufType::kF32:
      return {1, 4};
    case GgufType::kQ5:
      return {32, 22};
    case GgufType::kQ8:
      return {32, 34};
    case GgufType::kQ4K:
      return {256, 144};
    case GgufType::kQ6K:
      return {256, 210};
    default:
      return {1, 2};
  }
}

Tensor encode(const Tensor& values, GgufType type, const std::string& name) {
  switch (type) {
    case GgufType::kF32:
      return rounded(values, at::kFloat, name);
    case GgufType::kF16:
      return rounded(values, at::kHalf, name);
    case GgufType::kQ5:
      return in_blocks(values, type, encode_q5, name);
    case GgufType::kQ8:
      return in_q8(values, name);
    case GgufType::kQ4K:
      return in_blocks(values, type, encode_q4k, name);
    case GgufType::kQ6K:
      return in_blocks(values, type, encode_q6k, name);
    default:
      return rounded(values, at::kBFloat16, name);
  }
}

}  // namespace hone::exports
