#include "common/base/nvml.h"

#include <dlfcn.h>
#include <nvml.h>

#include <array>

#include "common/base/error.h"

// Calls a function of the library as nvml.h declares it, and tells whether it is there and
// succeeded.
#define CALL_NVML(function, ...) \
  succeeds<decltype(function)>(::dlsym(library_, #function) __VA_OPT__(, ) __VA_ARGS__)

namespace hone {
namespace {

template <class Function, class... Arguments>
bool succeeds(void* symbol, Arguments... arguments) {
  return symbol && reinterpret_cast<Function*>(symbol)(arguments...) == NVML_SUCCESS;
}

}  // namespace

// It stays loaded for the life of the process.
Nvml::Nvml() : library_(::dlopen("libnvidia-ml.so.1", RTLD_NOW)) {
  if (!library_) fail(Code::kUnavailable, "no NVIDIA driver is installed (libnvidia-ml.so.1)");
  if (!CALL_NVML(nvmlInit_v2))
    fail(Code::kUnavailable, "the NVIDIA driver is installed, but does not answer");
}

std::string Nvml::driver_version() const {
  std::array<char, NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE> text{};
  CALL_NVML(nvmlSystemGetDriverVersion, text.data(), static_cast<unsigned>(text.size()));
  return text.data();
}

int Nvml::cuda_version() const {
  int version = 0;
  CALL_NVML(nvmlSystemGetCudaDriverVersion, &version);
  return version;
}

v1::GpuReading Nvml::read(const v1::Device& device) const {
  v1::GpuReading reading;
  reading.set_device(device.id());
  // CUDA and NVML number the cards differently.
  nvmlDevice_t card{};
  if (!CALL_NVML(nvmlDeviceGetHandleByUUID, device.uuid().c_str(), &card)) return reading;
  if (nvmlMemory_t memory{}; CALL_NVML(nvmlDeviceGetMemoryInfo, card, &memory)) {
    reading.set_memory_used_bytes(memory.used);
    reading.set_memory_total_bytes(memory.total);
  }
  if (nvmlUtilization_t use{}; CALL_NVML(nvmlDeviceGetUtilizationRates, card, &use)) {
    reading.set_utilization(use.gpu / 100.0);
  }
  if (unsigned milliwatts = 0; CALL_NVML(nvmlDeviceGetPowerUsage, card, &milliwatts)) {
    reading.set_power_watts(milliwatts / 1000.0);
  }
  return reading;
}

}  // namespace hone
