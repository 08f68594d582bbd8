#include "data/images/resample.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

namespace hone::data {
namespace {

constexpr int kFractionBits = 22;
constexpr std::int32_t kHalf = 1 << (kFractionBits - 1);

// What one new pixel takes of a run of old ones.
struct Taps {
  std::int64_t first;
  std::vector<std::int32_t> weights;
};

double sinc(double x) {
  return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi);
}

// The bicubic one is Keys's, with a = -1/2.
double weight_at(double distance, Filter filter) {
  if (filter == Filter::kBilinear) return std::max(1 - distance, 0.0);
  if (filter == Filter::kLanczos) return distance < 3 ? sinc(distance) * sinc(distance / 3) : 0;
  if (distance < 1) return (1.5 * distance - 2.5) * distance * distance + 1;
  return distance < 2 ? (((distance - 5) * distance + 8) * distance - 4) * -0.5 : 0;
}

std::vector<Taps> taps_along(std::int64_t old_size, std::int64_t scaled, std::int64_t kept,
                             Filter filter) {
  const double step = static_cast<double>(old_size) / scaled;
  // When it shrinks, the filter widens, so that every old pixel counts.
  const double spread = std::max(step, 1.0);
  const double reach = spread * (filter == Filter::kLanczos   ? 3
                                 : filter == Filter::kBicubic ? 2
                                                              : 1);
  const std::int64_t skipped = (scaled - kept) / 2;
  std::vector<Taps> all;
  for (std::int64_t index = skipped; index < skipped + kept; ++index) {
    const double centre = (index + 0.5) * step;
    Taps& taps = all.emplace_back(std::max<std::int64_t>(std::floor(centre - reach + 0.5), 0));
    const auto end = std::min<std::int64_t>(std::floor(centre + reach + 0.5), old_size);
    std::vector<double> exact;
    for (std::int64_t old = taps.first; old < end; ++old)
      exact.push_back(weight_at(std::abs((old - centre + 0.5) * (1 / spread)), filter));
    const double sum = std::accumulate(exact.begin(), exact.end(), 0.0);
    for (const double weight : exact)
      taps.weights.push_back(
          static_cast<std::int32_t>(std::lround(std::ldexp(weight / sum, kFractionBits))));
  }
  return all;
}

std::uint8_t to_byte(std::int32_t sum) { return std::clamp(sum >> kFractionBits, 0, 255); }

Image scale_across(const Image& image, const std::vector<Taps>& columns) {
  Image result({image.size.height, std::ssize(columns)});
  for (std::int64_t y = 0; y < image.size.height; ++y) {
    std::uint8_t* to = result.at(y);
    for (const Taps& taps : columns) {
      const std::uint8_t* from = image.at(y, taps.first);
      std::array sums = {kHalf, kHalf, kHalf};
      for (const std::int32_t weight : taps.weights) {
        sums = {sums[0] + weight * from[0], sums[1] + weight * from[1], sums[2] + weight * from[2]};
        from += 3;
      }
      to = std::ranges::transform(sums, to, to_byte).out;
    }
  }
  return result;
}

Image scale_down(const Image& image, const std::vector<Taps>& rows) {
  Image result({std::ssize(rows), image.size.width});
  for (std::int64_t y = 0; const Taps& taps : rows) {
    std::vector sums(3 * image.size.width, kHalf);
    for (std::int64_t old = taps.first; const std::int32_t weight : taps.weights) {
      for (const std::uint8_t* from = image.at(old++); std::int32_t& sum : sums)
        sum += weight * *from++;
    }
    std::ranges::transform(sums, result.at(y++), to_byte);
  }
  return result;
}

}  // namespace

Image resample(const Image& image, ImageSize scaled, ImageSize kept, Filter filter) {
  if (scaled == image.size && kept == scaled) return image;
  const auto [height, width] = image.size;
  const std::vector<Taps> columns = taps_along(width, scaled.width, kept.width, filter);
  const std::vector<Taps> rows = taps_along(height, scaled.height, kept.height, filter);
  // The order decides the rounding, and this is Pillow 13's.
  const std::int64_t rows_lost = height - scaled.height;
  if (rows_lost > 0 && rows_lost > 2 * (width - scaled.width))
    return scale_across(scale_down(image, rows), columns);
  return scale_down(scale_across(image, columns), rows);
}

}  // namespace hone::data
