#include "worker/models/tensor_io.h"

#include <ATen/Dispatch.h>

#include <cmath>
#include <map>
#include <set>

#include "common/error.h"
#include "common/progress.h"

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

void copy_into(const Tensor& target, const StoredTensor& stored) {
  const Tensor source = view_of(stored, target.sizes());
  if (source.is_floating_point() != target.is_floating_point())
    refuse("{} is {}, but {} is expected", stored.name, stored.dtype,
           stored_name(target.scalar_type()));
  target.copy_(source);
  note_progress();
}

}  // namespace

void check_shape(const StoredTensor& stored, at::IntArrayRef shape) {
  if (shape != stored.shape) {
    refuse("{} has the shape [{}], but the config implies [{}]", stored.name,
           fmt::join(stored.shape, ", "), fmt::join(shape, ", "));
  }
}

Tensor view_of(const StoredTensor& stored, at::IntArrayRef shape) {
  check_shape(stored, shape);
  if (!stored_types().contains(stored.dtype))
    refuse("{} is {}; Hone reads only floating-point weights", stored.name, stored.dtype);
  const at::ScalarType type = stored_types().at(stored.dtype);
  Tensor bytes =
      at::from_blob(const_cast<char*>(stored.bytes.data()), {std::ssize(stored.bytes)}, at::kByte);
  if (reinterpret_cast<std::uintptr_t>(stored.bytes.data()) % at::elementSize(type) != 0)
    bytes = bytes.clone();
  return stored.strides.empty() ? bytes.view(type).view(shape)
                                : bytes.view(type).as_strided(shape, stored.strides);
}

Tensor weight_of(const StoredTensor& stored, at::IntArrayRef shape) {
  if (stored.dtype == "U8") refuse("{} is U8; Hone reads only floating-point weights", stored.name);
  return view_of(stored, shape);
}

void load_tensors(const TensorFiles& files, const NamedTensors& targets,
                  const NamedTensors& known) {
  Problems problems;
  std::set<std::string> expected;
  for (const NamedTensor& target : targets) {
    expected.insert(target.name);
    problems.collect([&] {
      if (!files.tensors().contains(target.name))
        refuse("{} lacks {}", files.source(), target.name);
      if (target.tensor.defined()) copy_into(target.tensor, files.tensors().at(target.name));
    });
    files.release();
  }
  for (const auto& [name, stored] : files.tensors()) {
    if (expected.contains(name)) continue;
    const auto same = std::ranges::find(known, name, &NamedTensor::name);
    if (same == known.end()) {
      problems.add("{} holds {}, which the config does not account for", files.source(), name);
    } else if (!weight_of(stored, same->tensor.sizes())
                    .to(same->tensor.options())
                    .equal(same->tensor)) {
      problems.add("{}: {} is not the model's", files.source(), name);
    }
  }
  problems.refuse_if_any();
}

void save_tensors(const fs::path& folder, const std::string& stem, const NamedTensors& tensors,
                  std::optional<at::ScalarType> dtype, std::int64_t max_shard_bytes) {
  std::vector<TensorHeader> headers;
  for (const auto& [name, tensor] : tensors)
    headers.push_back(
        {name, stored_name(dtype.value_or(tensor.scalar_type())), tensor.sizes().vec()});
  Tensor on_host;
  write_tensors(folder, stem, headers, max_shard_bytes, [&](std::size_t index) {
    const auto& [name, tensor] = tensors[index];
    on_host = tensor.cpu().to(dtype.value_or(tensor.scalar_type())).contiguous();
    if (!is_finite(on_host))
      fail(Code::kFailedPrecondition, "training has diverged: {} is not finite", name);
    return bytes_in(on_host);
  });
}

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
