// What the CPU's kernels share: a pack of values as one vector register.
//
// Only the files of the CPU's kernels are compiled for AVX2, so nothing in them may be shared with
// another by the linker. That is why these are static, and why they use no template of the standard
// library.
#pragma once

#include <cstring>
#include <type_traits>

#include "worker/kernels/host.h"

namespace hone::kernels::host {

template <class T>
struct VectorOf {
  using Type [[gnu::vector_size(kPack * sizeof(T))]] = T;
};
using Lanes = VectorOf<float>::Type;
using Integers = VectorOf<std::int32_t>::Type;
using Bits = VectorOf<std::uint32_t>::Type;

using Index = std::int64_t;

// The types in memory, beside float.
using BFloat16 = std::uint16_t;
using Half = _Float16;

inline constexpr Integers kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7};

// Calls `body` with a value of the type that `element` names.
template <class Body>
static void with_type(Element element, const Body& body) {
  if (element == Element::kFloat) body(float{});
  if (element == Element::kBFloat16) body(BFloat16{});
  if (element == Element::kHalf) body(Half{});
}

// Calls `body` with a value of that type and each of the items.
template <class Body>
[[gnu::flatten]] static void for_each_item(Element element, Items items, const Body& body) {
  with_type(element, [&](auto value) {
    for (Index item = items.begin; item < items.end; ++item) body(value, item);
  });
}

template <class T>
static inline Lanes widen(typename VectorOf<T>::Type stored) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return __builtin_bit_cast(Lanes, __builtin_convertvector(stored, Bits) << 16);
  } else {
    return __builtin_convertvector(stored, Lanes);
  }
}

// To the nearest, and a tie to the even one.
template <class T>
static inline typename VectorOf<T>::Type narrow(Lanes values) {
  using Stored = typename VectorOf<T>::Type;
  if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits = __builtin_bit_cast(Bits, values);
    const Bits rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const auto is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return __builtin_convertvector(is_nan ? Bits{} + 0x7fc0 : rounded, Stored);
  } else {
    return __builtin_convertvector(values, Stored);
  }
}

// With a `count` below kPack, only so many lanes touch memory.
template <class T>
static inline Lanes load(const void* base, std::int64_t offset, int count = kPack) {
  typename VectorOf<T>::Type stored{};
  std::memcpy(&stored, static_cast<const T*>(base) + offset, count * sizeof(T));
  return widen<T>(stored);
}

template <class T>
static inline void store(void* base, std::int64_t offset, Lanes values, int count = kPack) {
  const auto stored = narrow<T>(values);
  std::memcpy(static_cast<T*>(base) + offset, &stored, count * sizeof(T));
}

static inline float sum_of(Lanes x) {
  return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}

// The sum of each of eight packs, in about as many steps as two of `sum_of` take.
static inline Lanes sums_of(const Lanes* packs) {
  const auto in_pairs = [](Lanes a, Lanes b) {
    return __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +
           __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
  };
  const Lanes low = in_pairs(in_pairs(packs[0], packs[1]), in_pairs(packs[2], packs[3]));
  const Lanes high = in_pairs(in_pairs(packs[4], packs[5]), in_pairs(packs[6], packs[7]));
  return __builtin_shufflevector(low, high, 0, 1, 2, 3, 8, 9, 10, 11) +
         __builtin_shufflevector(low, high, 4, 5, 6, 7, 12, 13, 14, 15);
}

static inline Bits scramble(Bits bits) {
  bits = (bits ^ (bits >> 16)) * kScrambleFirst;
  return (bits ^ (bits >> 15)) * kScrambleSecond;
}

static inline float largest_of(Lanes x) {
  float largest = x[0];
  for (int lane = 1; lane < kPack; ++lane) largest = x[lane] > largest ? x[lane] : largest;
  return largest;
}

// e^x as power * (1 + rest * series), where `power` is one of two. For x from -87 to 88.
struct Exponential {
  Lanes power;
  Lanes rest;
  Lanes series;
};

static inline Exponential split_exp(Lanes x) {
  // Adding it rounds to a whole number, which is then in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const Lanes shifted = x * 0x1.715476p0F + kRounder;
  const Lanes twos = shifted - kRounder;
  // ln 2 in two parts, of which the first multiplies exactly.
  const Lanes rest = x - twos * 0x1.62e4p-1F - twos * 0x1.7f7d1cp-20F;
  Lanes series = rest * (1.0F / 5040) + 1.0F / 720;
  for (const float factor : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F})
    series = series * rest + factor;
  return {__builtin_bit_cast(Lanes, (__builtin_bit_cast(Bits, shifted) + 127) << 23), rest, series};
}

// Within an ulp or two. Results below 1e-28 are 0, since subnormal numbers slow a product down.
static inline Lanes exp_of(Lanes x) {
  constexpr float kLeast = -64;
  constexpr float kMost = 88;
  const auto [power, rest, series] = split_exp(x < kLeast  ? Lanes{}
                                               : x > kMost ? Lanes{} + kMost
                                                           : x);
  return x < kLeast ? Lanes{} : (series * rest + 1) * power;
}

// Cuts at -limit and limit. A NaN stays one.
static inline Lanes clamp_to(Lanes x, float limit) {
  return x < -limit ? Lanes{} - limit : x > limit ? Lanes{} + limit : x;
}

// It goes by e^2x - 1, which keeps the digits of a small x. From 10 on, the result rounds to 1.
static inline Lanes tanh_of(Lanes x) {
  const auto [power, rest, series] = split_exp(2 * clamp_to(x, 10));
  const Lanes less_one = power * (series * rest) + (power - 1);
  return less_one / (less_one + 2);
}

}  // namespace hone::kernels::host
