#include "worker/engine/device_memory.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <malloc.h>

#include <atomic>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <memory>

#include "common/base/machine.h"
#include "common/base/text.h"
#include "worker/ops/dispatch.h"

namespace hone::train {
namespace {

// Gives a CPU what a GPU's allocator has: a count of the tensors' bytes, their peak, and a limit at
// which an allocation throws.
struct CountingAllocator final : c10::Allocator {
  static inline std::atomic<std::int64_t> held = 0;
  static inline std::atomic<std::int64_t> peak = 0;
  static inline std::atomic<std::int64_t> limit = INT64_MAX;

  // What lies just before a tensor's data.
  struct Header {
    void* block;
    std::int64_t counted;
  };

  // It aligns by hand. glibc's posix_memalign fails to reuse a freed block for another of the same
  // size (its bug 14581), so gathering weights block by block would grow the heap without need.
  c10::DataPtr allocate(std::size_t size) override {
    if (size == 0) return {nullptr, nullptr, &release, at::kCPU};
    const auto counted = static_cast<std::int64_t>(OffDevice::depth > 0 ? 0 : size);
    TORCH_CHECK_WITH(OutOfMemoryError, counted <= limit - held,
                     "past the limit of the CPU's memory");
    std::size_t room = size + c10::gAlignment;
    auto* block = static_cast<Header*>(std::malloc(sizeof(Header) + room));
    TORCH_CHECK_WITH(OutOfMemoryError, block, "the system has no ", size, " bytes to give");
    void* data = block + 1;
    std::align(c10::gAlignment, size, data, room);
    static_cast<Header*>(data)[-1] = {block, counted};
    const std::int64_t now = held += counted;
    for (std::int64_t seen = peak; seen < now && !peak.compare_exchange_weak(seen, now);) {
    }
    return {data, data, &release, at::kCPU};
  }

  static void release(void* data) {
    if (!data) return;
    const Header header = static_cast<Header*>(data)[-1];
    held -= header.counted;
    std::free(header.block);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }
};

}  // namespace

std::int64_t available_memory_bytes(at::Device device) {
  return static_cast<std::int64_t>(at::accelerator::getMemoryInfo(device.index()).first) +
         at::accelerator::getDeviceStats(device.index()).reserved_bytes[0].current;
}

std::int64_t held_memory_bytes(at::Device device) {
  if (device.is_cpu()) return CountingAllocator::held;
  return at::accelerator::getDeviceStats(device.index()).allocated_bytes[0].current;
}

void limit_memory(at::Device device, std::int64_t bytes) {
  if (device.is_cpu()) {
    // glibc would hand each large tensor back to the system, and take a page fault for each 4 KiB
    // of the next.
    ::mallopt(M_MMAP_MAX, 0);
    ::mallopt(M_TRIM_THRESHOLD, INT_MAX);
    static CountingAllocator allocator;
    c10::SetCPUAllocator(&allocator, /*priority=*/1);
    CountingAllocator::limit = bytes;
  } else if (const auto card = kernels::find_card(device.index())) {
    // Passes change in size, and fixed segments would leave gaps that none of them fits. These are
    // read when the device is first used, and a trainer's limit never changes.
    std::string settings = "expandable_segments:True";
    if (bytes < card->memory_bytes)
      settings += fmt::format(",per_process_memory_fraction:{:f}",
                              static_cast<double>(bytes) / card->memory_bytes);
    // The operator's own settings come last, and so win.
    for (const char* name : {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}) {
      if (const auto own = environment(name)) settings += "," + *own;
    }
    c10::CachingAllocator::setAllocatorSettings(settings);
  }
}

std::int64_t peak_memory_bytes(at::Device device) {
  if (device.is_cpu()) return CountingAllocator::peak;
  return at::accelerator::getDeviceStats(device.index()).allocated_bytes[0].peak;
}

void forget_peak_memory(at::Device device) {
  if (!device.is_cpu()) at::accelerator::resetPeakStats(device.index());
  CountingAllocator::peak = CountingAllocator::held.load();
  std::ofstream("/proc/self/clear_refs") << "5";
}

void release_free_memory(at::Device device) {
  if (!device.is_cpu()) at::accelerator::emptyCache();
  if (device.is_cuda()) at::getHostAllocator(at::kCUDA)->empty_cache();
  ::malloc_trim(0);
}

MemoryMetrics::MemoryMetrics(at::Device device) : device_(device) {
  release_free_memory(device);
  forget_peak_memory(device);
  host_before_ = resident_bytes();
  if (!device.is_cpu()) device_before_ = held_memory_bytes(device);
}

Json MemoryMetrics::read() const {
  Json figures = Json::object();
  const auto add = [&](const char* where, std::int64_t before, std::int64_t now,
                       std::int64_t peak) {
    figures[fmt::format("train_mem_{}_alloc_delta", where)] = now - before;
    figures[fmt::format("train_mem_{}_peaked_delta", where)] =
        std::max<std::int64_t>(peak - now, 0);
  };
  ::malloc_trim(0);
  add("cpu", host_before_, resident_bytes(), peak_resident_bytes());
  if (!device_.is_cpu())
    add("gpu", device_before_, held_memory_bytes(device_), peak_memory_bytes(device_));
  return figures;
}

}  // namespace hone::train
