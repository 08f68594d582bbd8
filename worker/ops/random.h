// Randomness as a function of what it is for, so that a resume has no generator to restore.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <cstdint>
#include <string_view>

namespace hone::ops {

// 64 well-mixed bits from a key and the next part of an address, by SplitMix64's finaliser.
constexpr std::uint64_t derive(std::uint64_t key, std::uint64_t part) {
  std::uint64_t bits = key + (part + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

constexpr std::uint64_t derive(std::uint64_t key, std::string_view name) {
  for (const char letter : name) key = derive(key, static_cast<unsigned char>(letter));
  return key;
}

inline at::Generator generator_for(std::uint64_t key) {
  return at::detail::createCPUGenerator(key);
}

}  // namespace hone::ops
