#include "worker/engine/device.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <torch/version.h>

#include <cstdlib>

#include "arch/plan/planner.h"
#include "worker/engine/device_memory.h"
#include "worker/ops/dispatch.h"

namespace hone::train {
namespace {

// The libraries take memory outside the allocator at their first use on each thread. Near a step's
// peak that would fail with an error that no retry catches.
void warm_up(at::Device device) {
  const at::Tensor matrix = at::ones({8, 8}, device).requires_grad_();
  at::addmm(matrix[0], matrix, matrix).sum().backward();
}

// It is rounded down, so that a few megabytes more or less leave a job's layout alone.
std::int64_t plannable_bytes(const Device& device) {
  constexpr std::int64_t kStep = std::int64_t{256} << 20;
  if (device.id.is_cpu()) return device.memory_bytes;
  const std::int64_t found = available_memory_bytes(device.id) + arch::kContextBytes;
  return found >= device.memory_bytes ? device.memory_bytes : found / kStep * kStep;
}

}  // namespace

void configure_device(at::Device device, const v1::JobSpec& spec, std::int64_t memory_bytes) {
  limit_memory(device, memory_bytes);
  if (device.is_cpu()) return;
  at::Context& context = at::globalContext();
  context.setAllowTF32CuBLAS(spec.tf32());
  // cuBLAS would add the parts of a split sum in half precision, which LoRA's thin products invite.
  context.setAllowBF16ReductionCuBLAS(false);
  context.setAllowFP16ReductionCuBLAS(false);
  // cuDNN would build a plan for each new length, which in generation is each token.
  context.setSDPUseCuDNN(false);
  // cuBLAS reads this once, and a later job of this process may need it to be repeatable.
  ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 1);
  context.setDeterministicAlgorithms(spec.full_determinism(), false);
  context.setDeterministicFillUninitializedMemory(false);
  context.lazyInitDevice(device.type());
  at::accelerator::setDeviceIndex(device.index());
  warm_up(device);
}

Device configure_device(const Task& task) {
  const v1::Device& given = task.device();
  if (const auto reason = why_not_in_dtype(task.job().spec(), given)) refuse("{}", *reason);
  const at::Device id(given.id());
  at::set_num_threads(task.threads());
  configure_device(id, task.job().spec(), given.memory_bytes());
  Device device{
      id, given.memory_bytes(),
      given.description().empty() ? c10::DeviceTypeName(id.type(), true) : given.description(),
      arch::Abilities::of(given)};
  device.abilities.apply(task.verdict());
  return device;
}

Device agree_on(Device device, const parallel::Ranks& ranks) {
  arch::Abilities& abilities = device.abilities;
  const Json own = {{"name", device.name},
                    {"memory", plannable_bytes(device)},
                    {"capability", abilities.compute_capability},
                    {"usable", abilities.usable.bits().to_ullong()},
                    {"faster", abilities.timed_faster.bits().to_ullong()}};
  const auto kernels_in = [](const Json& bits) {
    return arch::KernelSet(arch::KernelSet::Bits(bits.get<std::uint64_t>()));
  };
  const std::vector<std::string> all = ranks.host.exchange(own.dump());
  for (const std::string& text : all) {
    const Json other = Json::parse(text);
    if (other["capability"] != own["capability"])
      refuse("{} and {} are too different to share a job; choose one kind with worker_labels",
             device.name, other["name"].get<std::string>());
    device.memory_bytes = std::min<std::int64_t>(device.memory_bytes, other["memory"]);
    abilities.usable = abilities.usable & kernels_in(other["usable"]);
  }
  const Json first = Json::parse(all.front());
  device.name = first["name"];
  abilities.timed_faster = kernels_in(first["faster"]);
  return device;
}

internal::Devices list_accelerators() {
  internal::Devices devices;
  devices.set_runtime(fmt::format("LibTorch {}, {}", TORCH_VERSION, kernels::describe_driver()));
  const auto type = at::accelerator::getAccelerator();
  for (c10::DeviceIndex index = 0; type && index < at::accelerator::deviceCount(); ++index) {
    v1::Device& device = *devices.add_accelerators();
    device.set_id(at::Device(*type, index).str());
    if (const auto card = kernels::find_card(index)) {
      device.set_description(card->name);
      device.set_memory_bytes(card->memory_bytes);
      device.set_compute_capability(card->capability);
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

}  // namespace hone::train
