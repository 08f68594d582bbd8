#include "arch/layers/module.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace hone::arch {

const char* name_of(Role role) {
  constexpr std::array kNames = {"tower", "projector", "aggregator", "encoder", "decoder"};
  return kNames.at(static_cast<std::size_t>(role));
}

std::int64_t Linear::outputs() const {
  std::int64_t total = 0;
  for (const Part& part : parts) total += part.outputs;
  return total;
}

Linear biased(const std::string& path, std::int64_t inputs, std::int64_t outputs) {
  return {{{path, outputs}}, inputs, /*has_bias=*/true};
}

Linear convolution(const std::string& path, std::int64_t outputs,
                   const std::vector<std::int64_t>& filter, bool has_bias) {
  return {.parts = {{path, outputs}},
          .inputs = std::reduce(filter.begin(), filter.end(), std::int64_t{1}, std::multiplies()),
          .has_bias = has_bias,
          .filter = filter};
}

std::string join_path(const std::string& prefix, const std::string& path) {
  return prefix.empty() || path.empty() ? prefix + path : prefix + "." + path;
}

std::string last_part(const std::string& path) { return path.substr(path.rfind('.') + 1); }

std::string parent_of(const std::string& path) { return path.substr(0, path.rfind('.')); }

bool path_ends_with(const std::string& path, const std::string& end) {
  return ("." + path).ends_with("." + end);
}

bool ends_with_any(const std::string& path, const std::vector<std::string>& ends) {
  return std::ranges::any_of(ends, [&](const auto& end) { return path_ends_with(path, end); });
}

Module& ModuleLister::append(Module module) const {
  for (Module::Part& part : module.parts) part.path = join_path(prefix_, part.path);
  module.role = role_;
  module.unit = unit_;
  module.is_unused = is_unused_;
  return list_->emplace_back(std::move(module));
}

Module& ModuleLister::add(const Linear& linear) const {
  Module module{.kind = linear.filter.empty() ? Module::Kind::kLinear : Module::Kind::kConvolution,
                .columns = linear.inputs,
                .has_bias = linear.has_bias,
                .transposed = linear.transposed,
                .shape = linear.filter,
                .has_bare_name = linear.has_bare_name,
                .is_clipped = linear.is_clipped};
  if (!linear.filter.empty()) module.shape.insert(module.shape.begin(), linear.outputs());
  for (const auto& [path, outputs] : linear.parts) {
    module.parts.push_back({path, outputs});
    if (!linear.is_clipped) continue;
    for (const char* bound : kClipBounds)
      add(BareTensor{join_path(parent_of(path), bound), {}}).is_constant = true;
  }
  return append(std::move(module));
}

Module& ModuleLister::add(const Norm& norm) const {
  return append(
      {.kind = Module::Kind::kNorm, .parts = {{norm.path, norm.width}}, .has_bias = norm.has_bias});
}

Module& ModuleLister::add(const Embedding& embedding) const {
  return append({.kind = Module::Kind::kEmbedding,
                 .parts = {{embedding.path, embedding.rows}},
                 .columns = embedding.width,
                 .shape = embedding.shape,
                 .has_bare_name = !embedding.shape.empty()});
}

Module& ModuleLister::add(const BareTensor& tensor) const {
  std::int64_t size = 1;
  for (const std::int64_t side : tensor.shape) size *= side;
  return append({.kind = Module::Kind::kBareTensor,
                 .parts = {{tensor.path, size}},
                 .shape = tensor.shape,
                 .has_bare_name = true,
                 .deviation = tensor.deviation});
}

Module& ModuleLister::add(const StackedLinear& stack) const {
  std::vector shape = {stack.experts, stack.outputs, stack.inputs};
  if (stack.transposed) std::swap(shape[1], shape[2]);
  return append({.kind = Module::Kind::kExperts,
                 .parts = {{stack.path, stack.experts * stack.outputs}},
                 .columns = stack.inputs,
                 .transposed = stack.transposed,
                 .shape = shape,
                 .has_bare_name = true,
                 .experts = stack.experts,
                 .pieces = stack.pieces});
}

}  // namespace hone::arch
