// Between safetensors files and tensors.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/tensor_files.h"
#include "worker/ops/autograd.h"

namespace hone::models {

using at::Tensor;

struct NamedTensor {
  std::string name;
  Tensor tensor;
};
using NamedTensors = std::vector<NamedTensor>;

void check_shape(const StoredTensor& stored, at::IntArrayRef shape);
// A view of the file where it can be, and not to be written to. Refuses another shape than `shape`.
Tensor view_of(const StoredTensor& stored, at::IntArrayRef shape);
// The same for a weight, which must be of a floating-point type.
Tensor weight_of(const StoredTensor& stored, at::IntArrayRef shape);

// Fills the tensors from the files, passing over those that are undefined. Strict: a missing,
// surplus or misshapen one is refused. The files may also hold any of `known`, with the values that
// it has.
void load_tensors(const TensorFiles& files, const NamedTensors& targets,
                  const NamedTensors& known = {});

// Takes one tensor at a time off the device. Without a `dtype`, each keeps its own.
void save_tensors(const fs::path& folder, const std::string& stem, const NamedTensors& tensors,
                  std::optional<at::ScalarType> dtype, std::int64_t max_shard_bytes);

// safetensors' name for a type.
std::string stored_name(at::ScalarType dtype);
// Of a contiguous tensor on the host.
bool is_finite(const Tensor& tensor);
std::string_view bytes_in(const Tensor& tensor);

}  // namespace hone::models
