#include "worker/models/tensor_io.h"

#include <ATen/Dispatch.h>

#include <cmath>
#include <map>
#include <set>

#include "common/error.h"
#include "common/hash.h"
#include "common/progress.h"

namespace hone::models {
namespace {

const std::map<std::string, at::ScalarType>& float_types() {
  static const std::map<std::string, at::ScalarType> kTypes = {
      {"F32", at::kFloat}, {"BF16", at::kBFloat16}, {"F16", at::kHalf}, {"F64", at::kDouble}};
  return kTypes;
}

at::ScalarType type_of(const StoredTensor& stored) {
  if (!float_types().contains(stored.dtype)) {
    refuse("{} is {}; Hone reads only floating-point weights", stored.name, stored.dtype);
  }
  return float_types().at(stored.dtype);
}

void copy_into(const Tensor& target, const StoredTensor& stored) {
  if (target.sizes() != stored.shape) {
    refuse("{} has the shape [{}], but the config implies [{}]", stored.name,
           fmt::join(stored.shape, ", "), fmt::join(target.sizes(), ", "));
  }
  Tensor bytes =
      at::from_blob(const_cast<char*>(stored.bytes.data()), {std::ssize(stored.bytes)}, at::kByte);
  if (reinterpret_cast<std::uintptr_t>(stored.bytes.data()) % at::elementSize(type_of(stored)) !=
      0) {
    bytes = bytes.clone();
  }
  target.copy_(bytes.view(type_of(stored)).view(stored.shape));
  note_progress();
}

// `names_for` lists the stored names that may fill a target, best first. An undefined target is
// expected, but not read.
void load_strictly(const TensorFiles& files, const NamedTensors& targets,
                   const std::function<std::vector<std::string>(const std::string&)>& names_for,
                   const std::function<bool(const std::string&)>& may_be_unused) {
  Problems problems;
  std::set<std::string> expected;
  for (const NamedTensor& target : targets) {
    const std::vector<std::string> names = names_for(target.name);
    expected.insert(names.begin(), names.end());
    const auto name = std::ranges::find_if(
        names, [&](const std::string& candidate) { return files.tensors().contains(candidate); });
    problems.collect([&] {
      if (name == names.end()) refuse("{} lacks {}", files.source(), target.name);
      if (target.tensor.defined()) copy_into(target.tensor, files.tensors().at(*name));
    });
  }
  for (const auto& [name, stored] : files.tensors()) {
    if (!expected.contains(name) && !may_be_unused(name)) {
      problems.add("{} holds {}, which the config does not account for", files.source(), name);
    }
  }
  problems.refuse_if_any();
}

// A plain loop: in a checkpoint's thread, ATen would start a second team of threads beside
// training's.
bool is_finite(const Tensor& on_host) {
  return AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kHalf, at::kBFloat16, on_host.scalar_type(), "is_finite", [&] {
        const std::span values(on_host.const_data_ptr<scalar_t>(), on_host.numel());
        return std::ranges::all_of(values, [](double value) { return std::isfinite(value); });
      });
}

std::string head_name() { return std::string(kHeadModule) + ".weight"; }

}  // namespace

void load_tensors(const TensorFiles& files, const NamedTensors& targets,
                  const NamedTensors& known) {
  const auto is_known = [&](const std::string& name) {
    const auto same = std::ranges::find(known, name, &NamedTensor::name);
    if (same == known.end()) return false;
    const Tensor stored = at::empty_like(same->tensor);
    copy_into(stored, files.tensors().at(name));
    if (!stored.equal(same->tensor)) refuse("{}: {} is not the model's", files.source(), name);
    return true;
  };
  load_strictly(
      files, targets, [](const std::string& name) { return std::vector{name}; }, is_known);
}

void save_tensors(const fs::path& folder, const std::string& stem, const NamedTensors& tensors,
                  at::ScalarType dtype, std::int64_t max_shard_bytes) {
  const auto type =
      std::ranges::find(float_types(), dtype, [](const auto& pair) { return pair.second; });
  std::vector<TensorHeader> headers;
  for (const auto& [name, tensor] : tensors) {
    headers.push_back({name, type->first, tensor.sizes().vec()});
  }
  Tensor on_host;
  write_tensors(folder, stem, headers, max_shard_bytes, [&](std::size_t index) {
    on_host = tensors[index].tensor.to(dtype).contiguous().cpu();
    if (!is_finite(on_host)) {
      fail(Code::kFailedPrecondition, "training has diverged: {} is not finite",
           tensors[index].name);
    }
    return std::string_view(static_cast<const char*>(on_host.data_ptr()), on_host.nbytes());
  });
}

bool BaseWeights::has_own_head() const {
  const auto head = files_.tensors().find(head_name());
  if (head == files_.tensors().end()) return false;
  for (const auto& [name, stored] : files_.tensors()) {
    if (name.ends_with("embed_tokens.weight") || name.ends_with("wte.weight")) {
      return stored.bytes != head->second.bytes;
    }
  }
  return false;
}

at::ScalarType BaseWeights::dtype() const {
  const auto size = [](const auto& entry) { return entry.second.bytes.size(); };
  return type_of(std::ranges::max_element(files_.tensors(), {}, size)->second);
}

std::string BaseWeights::fingerprint() const {
  std::string starts;
  for (const auto& [name, stored] : files_.tensors()) starts += stored.bytes.substr(0, 4096);
  return sha256(starts);
}

void BaseWeights::load_into(const Decoder& model, bool tied, bool only_trained) const {
  NamedTensors targets;
  for (const View& view : model.parameters().views()) {
    if (view.parameter->added) continue;
    const bool is_there = only_trained && !view.parameter->trained;
    targets.push_back({view.name, is_there ? Tensor() : model.parameters().values(view)});
  }

  // A model that was saved without its head lacks the first part of each name.
  const std::string embeddings = model.layers().tokens.table->parts.front().name;
  const auto short_form = [](const std::string& name) { return name.substr(name.find('.') + 1); };
  const auto names_for = [&](const std::string& name) -> std::vector<std::string> {
    const bool shared = tied && (name == embeddings || name == head_name());
    if (shared) return {name, embeddings, short_form(embeddings), head_name()};
    return {name, short_form(name)};
  };
  // Older versions of transformers saved these constants beside the weights.
  const auto is_constant = [](const std::string& name) {
    return name.ends_with("rotary_emb.inv_freq") || name.ends_with(".attn.bias") ||
           name.ends_with(".attn.masked_bias");
  };
  load_strictly(files_, targets, names_for, is_constant);
}

}  // namespace hone::models
