#include "worker/model/weights/tensor_io.h"

#include <ATen/Dispatch.h>

#include <cmath>
#include <map>

#include "common/base/error.h"
#include "common/base/progress.h"

namespace hone::models {
namespace {

const std::map<std::string, at::ScalarType>& stored_types() {
  static const std::map<std::string, at::ScalarType> kTypes = {{"F32", at::kFloat},
                                                               {"BF16", at::kBFloat16},
                                                               {"F16", at::kHalf},
                                                               {"F64", at::kDouble},
                                                               {"U8", at::kByte}};
  return kTypes;
}

void copy_into(const TensorShard& target, const StoredTensor& stored) {
  const Tensor source = view_of(stored, target.shape);
  if (source.is_floating_point() != target.values.is_floating_point())
    refuse("{} is {}, but {} is expected", stored.name, stored.dtype,
           stored_name(target.values.scalar_type()));
  target.assign(source);
  note_progress();
}

}  // namespace

Tensor view_of(const StoredTensor& stored, at::IntArrayRef shape) {
  stored.check_shape(shape);
  if (stored.dtype != "U8") stored.check_is_floating_point();
  const at::ScalarType type = stored_types().at(stored.dtype);
  Tensor bytes =
      at::from_blob(const_cast<char*>(stored.bytes.data()), {std::ssize(stored.bytes)}, at::kByte);
  if (reinterpret_cast<std::uintptr_t>(stored.bytes.data()) % at::elementSize(type) != 0)
    bytes = bytes.clone();
  return stored.strides.empty() ? bytes.view(type).view(shape)
                                : bytes.view(type).as_strided(shape, stored.strides);
}

Tensor weight_of(const StoredTensor& stored, at::IntArrayRef shape) {
  stored.check_is_floating_point();
  return view_of(stored, shape);
}

void load_tensors(const TensorFiles& files, const TensorShards& targets,
                  std::set<std::string> allowed) {
  Problems problems;
  for (const TensorShard& target : targets) {
    allowed.insert(target.name);
    problems.collect([&] {
      if (!files.tensors().contains(target.name))
        refuse("{} lacks {}", files.source(), target.name);
      if (target.values.defined()) copy_into(target, files.tensors().at(target.name));
    });
    files.release();
  }
  for (const auto& [name, stored] : files.tensors()) {
    if (!allowed.contains(name))
      problems.add("{} holds {}, which the config does not account for", files.source(), name);
  }
  problems.refuse_if_any();
}

at::ScalarType stored_type(const std::string& name) { return stored_types().at(name); }

std::string stored_name(at::ScalarType dtype) {
  return std::ranges::find(stored_types(), dtype, [](const auto& pair) { return pair.second; })
      ->first;
}

// A plain loop: in a checkpoint's thread, ATen would start a second team of threads beside
// training's.
bool is_finite(const Tensor& tensor) {
  if (!tensor.is_floating_point()) return true;
  return AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kHalf, at::kBFloat16, tensor.scalar_type(), "is_finite", [&] {
        const std::span values(tensor.const_data_ptr<scalar_t>(), tensor.numel());
        return std::ranges::all_of(values, [](double value) { return std::isfinite(value); });
      });
}

std::string_view bytes_in(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

}  // namespace hone::models
