#include "worker/train/compute.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <sys/resource.h>

#include <cstdlib>

#include "worker/ops/dispatch.h"

namespace hone::train {
namespace {

bool has_fast_bf16(at::Device device) {
  if (!device.is_cuda()) return !device.is_cpu();
  const auto card = kernels::find_card(device.index());
  return card && card->tuned;
}

at::ScalarType choose_dtype(const std::string& name, at::Device device) {
  if (name == "auto") return has_fast_bf16(device) ? at::kBFloat16 : at::kFloat;
  if (name == "bf16" && !device.is_cpu() && !has_fast_bf16(device)) {
    refuse("dtype: bf16 needs an Ampere card or later; use fp16 on this one");
  }
  if (name == "fp32") return at::kFloat;
  return name == "bf16" ? at::kBFloat16 : at::kHalf;
}

}  // namespace

Compute configure_compute(const Task& task) {
  const v1::JobSpec& spec = task.job().spec();
  const at::Device device(task.device().id());
  at::set_num_threads(task.threads());
  ops::set_plain(spec.kernels() == "plain");
  if (!device.is_cpu()) {
    at::Context& context = at::globalContext();
    context.setAllowTF32CuBLAS(spec.tf32());
    // cuDNN would build a plan for each new length, which in generation is each token.
    context.setSDPUseCuDNN(false);
    if (spec.full_determinism()) {
      ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 1);
      context.setDeterministicAlgorithms(true, false);
      context.setDeterministicFillUninitializedMemory(false);
    }
    context.lazyInitDevice(device.type());
    at::accelerator::setDeviceIndex(device.index());
  }
  return {device, choose_dtype(spec.dtype(), device), task.device().memory_bytes()};
}

std::vector<v1::Device> list_accelerators() {
  std::vector<v1::Device> devices;
  const auto type = at::accelerator::getAccelerator();
  for (c10::DeviceIndex index = 0; type && index < at::accelerator::deviceCount(); ++index) {
    v1::Device& device = devices.emplace_back();
    device.set_id(at::Device(*type, index).str());
    if (const auto card = kernels::find_card(index)) {
      device.set_description(card->name);
      device.set_memory_bytes(card->memory_bytes);
      const std::string hex = fmt::format("{:02x}", fmt::join(card->uuid, ""));
      device.set_uuid(fmt::format("GPU-{}-{}-{}-{}-{}", hex.substr(0, 8), hex.substr(8, 4),
                                  hex.substr(12, 4), hex.substr(16, 4), hex.substr(20)));
    } else {
      at::globalContext().lazyInitDevice(*type);
      device.set_memory_bytes(
          static_cast<std::int64_t>(at::accelerator::getMemoryInfo(index).second));
    }
  }
  return devices;
}

std::int64_t peak_memory_bytes(at::Device device) {
  if (!device.is_cpu())
    return at::accelerator::getDeviceStats(device.index()).allocated_bytes[0].peak;
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

std::string short_name(at::ScalarType dtype) {
  if (dtype == at::kFloat) return "fp32";
  return dtype == at::kBFloat16 ? "bf16" : "fp16";
}

HostCopy::HostCopy(const at::Tensor& tensor) : copy_(tensor), arrived_(tensor.device().type()) {
  if (tensor.is_cpu()) return;
  copy_ = at::empty(tensor.sizes(), at::TensorOptions(tensor.scalar_type()).pinned_memory(true));
  copy_.copy_(tensor, /*non_blocking=*/true);
  arrived_.record(at::accelerator::getCurrentStream(tensor.device().index()));
}

const at::Tensor& HostCopy::wait() const {
  if (arrived_.was_marked_for_recording()) arrived_.synchronize();
  return copy_;
}

}  // namespace hone::train
