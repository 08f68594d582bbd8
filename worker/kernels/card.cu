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
            properties.major >= 8,
            properties.major * 10 + properties.minor >= 89,
            {}};
  std::memcpy(card.uuid.data(), properties.uuid.bytes, card.uuid.size());
  return card;
}

bool run_on_host() { return false; }

}  // namespace hone::kernels
