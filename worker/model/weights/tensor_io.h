// Between safetensors files and tensors.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "common/formats/tensor_files.h"
#include "worker/model/weights/tensor_shard.h"

namespace hone::models {

// A view of the file where it can be, and not to be written to. Refuses another shape than `shape`.
Tensor view_of(const StoredTensor& stored, at::IntArrayRef shape);
// The same for a weight, which must be of a floating-point type.
Tensor weight_of(const StoredTensor& stored, at::IntArrayRef shape);

// Fills the shards from the files, passing over those that are undefined. Strict: a missing,
// surplus or misshapen tensor is refused, unless its name is among `allowed`.
void load_tensors(const TensorFiles& files, const TensorShards& targets,
                  std::set<std::string> allowed = {});

// safetensors' name for a type, and the type of such a name, which a weight has.
at::ScalarType stored_type(const std::string& name);
std::string stored_name(at::ScalarType dtype);
// Of a contiguous tensor on the host.
bool is_finite(const Tensor& tensor);
std::string_view bytes_in(const Tensor& tensor);

}  // namespace hone::models
