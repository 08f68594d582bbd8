#include "worker/train/compute.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>

#include <cstdlib>

#include "worker/ops/dispatch.h"
#include "worker/train/device_memory.h"

namespace hone::train {
namespace {

bool has_fast_bf16(at::Device device) {
  if (!device.is_cuda()) return !device.is_cpu();
  const auto card = kernels::find_card(device.index());
  return card && card->tuned;
}

at::ScalarType choose_dtype(const std::string& name, const v1::Device& where) {
  const at::Device device(where.id());
  if (name == "auto") return has_fast_bf16(device) ? at::kBFloat16 : at::kFloat;
  if (name == "bf16" && !device.is_cpu() && !has_fast_bf16(device)) {
    refuse("dtype: bf16 needs an Ampere card or later; use fp16 on this one");
  }
  const auto card = device.is_cuda() ? kernels::find_card(device.index()) : std::nullopt;
  if (name == "fp8" && !device.is_cpu() && !(card && card->has_fp8)) {
    refuse("dtype: fp8 needs an Ada or Hopper card or later, and {} is {}", where.id(),
           where.description());
  }
  if (name == "fp32") return at::kFloat;
  return name == "fp16" ? at::kHalf : at::kBFloat16;
}

}  // namespace

std::string Compute::dtype_name() const {
  if (fp8) return "fp8";
  if (dtype == at::kFloat) return "fp32";
  return dtype == at::kBFloat16 ? "bf16" : "fp16";
}

Compute configure_compute(const Task& task) {
  const v1::JobSpec& spec = task.job().spec();
  const at::Device device(task.device().id());
  at::set_num_threads(task.threads());
  ops::set_plain(spec.kernels() == "plain");
  limit_memory(device, task.device().memory_bytes());
  if (!device.is_cpu()) {
    at::Context& context = at::globalContext();
    context.setAllowTF32CuBLAS(spec.tf32());
    // cuDNN would build a plan for each new length, which in generation is each token.
    context.setSDPUseCuDNN(false);
    // cuBLAS reads this once, and a later job of this process may need it to be repeatable.
    ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 1);
    context.setDeterministicAlgorithms(spec.full_determinism(), false);
    context.setDeterministicFillUninitializedMemory(false);
    context.lazyInitDevice(device.type());
    at::accelerator::setDeviceIndex(device.index());
  }
  const std::string& card = task.device().description();
  return {device, choose_dtype(spec.dtype(), task.device()), task.device().memory_bytes(),
          spec.dtype() == "fp8", card.empty() ? c10::DeviceTypeName(device.type(), true) : card};
}

Compute agree_on(Compute compute, const parallel::Ranks& ranks) {
  const Json own = {{"name", compute.name},
                    {"memory", compute.memory_bytes},
                    {"arithmetic", {compute.dtype_name(), ops::has_kernels(compute.device)}}};
  const std::vector<std::string> all = ranks.host.exchange(own.dump());
  for (const std::string& text : all) {
    const Json other = Json::parse(text);
    if (other["arithmetic"] != own["arithmetic"])
      refuse("{} and {} are too different to share a job; choose one kind with worker_labels",
             compute.name, other["name"].get<std::string>());
    compute.memory_bytes = std::min<std::int64_t>(compute.memory_bytes, other["memory"]);
  }
  compute.name = Json::parse(all.front())["name"];
  return compute;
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

}  // namespace hone::train
