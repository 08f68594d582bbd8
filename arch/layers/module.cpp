#include "arch/layers/module.h"

#include <array>

namespace hone::arch {

const char* name_of(Role role) {
  constexpr std::array kNames = {"tower", "projector", "encoder", "decoder"};
  return kNames.at(static_cast<std::size_t>(role));
}

std::int64_t Linear::outputs() const {
  std::int64_t total = 0;
  for (const Part& part : parts) total += part.outputs;
  return total;
}

std::string join_path(const std::string& prefix, const std::string& path) {
  return prefix.empty() || path.empty() ? prefix + path : prefix + "." + path;
}

std::string last_part(const std::string& path) { return path.substr(path.rfind('.') + 1); }

Module& ModuleLister::append(Module module) const {
  for (Module::Part& part : module.parts) part.path = join_path(prefix_, part.path);
  module.role = role_;
  module.unit = unit_;
  module.is_unused = is_unused_;
  return list_->emplace_back(std::move(module));
}

Module& ModuleLister::add(const Linear& linear, const std::vector<std::string>& gguf_names) const {
  Module module{.kind = Module::Kind::kLinear,
                .columns = linear.inputs,
                .has_bias = linear.has_bias,
                .transposed = linear.transposed};
  for (const auto& [path, outputs] : linear.parts)
    module.parts.push_back(
        {path, outputs, gguf_names.empty() ? "" : gguf_names.at(module.parts.size())});
  return append(std::move(module));
}

Module& ModuleLister::add(const Norm& norm, const std::string& gguf_name) const {
  return append({.kind = Module::Kind::kNorm,
                 .parts = {{norm.path, norm.width, gguf_name}},
                 .has_bias = norm.has_bias});
}

Module& ModuleLister::add(const Embedding& embedding, const std::string& gguf_name) const {
  return append({.kind = Module::Kind::kEmbedding,
                 .parts = {{embedding.path, embedding.rows, gguf_name}},
                 .columns = embedding.width});
}

Module& ModuleLister::add(const BareTensor& tensor) const {
  std::int64_t size = 1;
  for (const std::int64_t side : tensor.shape) size *= side;
  return append(
      {.kind = Module::Kind::kBareTensor, .parts = {{tensor.path, size}}, .shape = tensor.shape});
}

}  // namespace hone::arch
