#include <cuda_runtime.h>

#include "worker/kernels/kernels.h"

namespace hone::kernels {

std::optional<Card> find_card(int index) {
  cudaDeviceProp properties{};
  if (cudaGetDeviceProperties(&properties, index) != cudaSuccess) {
    cudaGetLastError();
    return std::nullopt;
  }
  return Card{properties.name, static_cast<std::int64_t>(properties.totalGlobalMem),
              properties.major >= 8};
}

bool run_on_host() { return false; }

}  // namespace hone::kernels
