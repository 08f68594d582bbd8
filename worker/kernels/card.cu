#include <cuda_runtime.h>

#include <cstring>

#include "worker/kernels/kernels.h"

namespace hone::kernels {

std::optional<Card> find_card(int index) {
  cudaDeviceProp properties{};
  if (cudaGetDeviceProperties(&properties, index) != cudaSuccess) {
    cudaGetLastError();
    return std::nullopt;
  }
  Card card{properties.name,
            static_cast<std::int64_t>(properties.totalGlobalMem),
            properties.major * 10 + properties.minor,
            properties.multiProcessorCount,
            {}};
  std::memcpy(card.uuid.data(), properties.uuid.bytes, card.uuid.size());
  return card;
}

std::string describe_driver() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace hone::kernels
