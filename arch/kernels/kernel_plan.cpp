#include "arch/kernels/kernel_plan.h"

#include <fmt/ranges.h>

namespace hone::arch {

std::optional<Kernel> find_kernel(std::string_view name) {
  for (std::size_t index = 0; index < kKernelNames.size(); ++index) {
    if (name == kKernelNames[index]) return static_cast<Kernel>(index);
  }
  return std::nullopt;
}

std::vector<Kernel> KernelSet::members() const {
  std::vector<Kernel> kernels;
  for (std::size_t index = 0; index < bits_.size(); ++index) {
    if (bits_[index]) kernels.push_back(static_cast<Kernel>(index));
  }
  return kernels;
}

std::vector<std::string> KernelSet::names() const {
  std::vector<std::string> names;
  for (const Kernel kernel : members()) names.emplace_back(name_of(kernel));
  return names;
}

std::string KernelPlan::describe() const {
  if (kernels.empty()) return "kernels: plain";
  return fmt::format("kernels: {}", fmt::join(kernels.names(), ", "));
}

}  // namespace hone::arch
