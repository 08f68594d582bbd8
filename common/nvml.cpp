#include "common/nvml.h"

#include <dlfcn.h>

#include <array>

#include "common/error.h"

namespace hone {
namespace {

// As nvml.h has them.
struct Memory {
  unsigned long long total;
  unsigned long long free;
  unsigned long long used;
};

struct Utilization {
  unsigned gpu_percent;
  unsigned memory_percent;
};

}  // namespace

template <class... Arguments>
bool Nvml::call(const char* function, Arguments... arguments) const {
  const auto found = reinterpret_cast<int (*)(Arguments...)>(::dlsym(library_, function));
  return found && found(arguments...) == 0;
}

// It stays loaded for the life of the process.
Nvml::Nvml() : library_(::dlopen("libnvidia-ml.so.1", RTLD_NOW)) {
  if (!library_) fail(Code::kUnavailable, "no NVIDIA driver is installed (libnvidia-ml.so.1)");
  if (!call("nvmlInit_v2"))
    fail(Code::kUnavailable, "the NVIDIA driver is installed, but does not answer");
}

std::string Nvml::driver_version() const {
  std::array<char, 80> text{};
  call("nvmlSystemGetDriverVersion", text.data(), static_cast<unsigned>(text.size()));
  return text.data();
}

int Nvml::cuda_version() const {
  int version = 0;
  call("nvmlSystemGetCudaDriverVersion", &version);
  return version;
}

v1::GpuReading Nvml::read(const v1::Device& device) const {
  v1::GpuReading reading;
  reading.set_device(device.id());
  // CUDA and NVML number the cards differently.
  void* card = nullptr;
  if (!call("nvmlDeviceGetHandleByUUID", device.uuid().c_str(), &card)) return reading;
  if (Memory memory{}; call("nvmlDeviceGetMemoryInfo", card, &memory)) {
    reading.set_memory_used_bytes(memory.used);
    reading.set_memory_total_bytes(memory.total);
  }
  if (Utilization use{}; call("nvmlDeviceGetUtilizationRates", card, &use)) {
    reading.set_utilization(use.gpu_percent / 100.0);
  }
  if (unsigned milliwatts = 0; call("nvmlDeviceGetPowerUsage", card, &milliwatts)) {
    reading.set_power_watts(milliwatts / 1000.0);
  }
  return reading;
}

}  // namespace hone
