// NVIDIA's management library for the stand-in device's first card. 3 of its 8 GiB are in use, it
// is busy 75% of the time, and it draws 123.5 W. tests/support/standin.py gives it to a worker.
#include <nvml.h>

#include <string_view>

nvmlReturn_t nvmlInit_v2() { return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* uuid, nvmlDevice_t* /*device*/) {
  return std::string_view(uuid) == "GPU-00000000-0000-0000-0000-000000000000"
             ? NVML_SUCCESS
             : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t /*device*/, nvmlMemory_t* memory) {
  *memory = {.total = 8ULL << 30, .free = 5ULL << 30, .used = 3ULL << 30};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t /*device*/,
                                           nvmlUtilization_t* utilization) {
  *utilization = {.gpu = 75, .memory = 20};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t /*device*/, unsigned* power) {
  *power = 123'500;
  return NVML_SUCCESS;
}
