#include "worker/models/base_weights.h"

#include <set>

#include "common/hash.h"
#include "common/progress.h"
#include "worker/models/stored_nf4.h"

namespace hone::models {
namespace {

using Format = ops::PackedRows::Format;

std::string head_name() { return std::string(shapes::kHeadModule) + ".weight"; }

// A model that was saved without its head lacks the first part of each name.
std::string short_form(const std::string& name) { return name.substr(name.find('.') + 1); }

// Older versions of transformers saved these beside the weights.
bool is_leftover(const std::string& name, const shapes::ModelConfig& config) {
  if (config.positions == shapes::Positions::kSinusoidal &&
      name.ends_with("embed_positions.weight"))
    return true;
  if (config.stored_in_4_bits && describes_packed_weight(name)) return true;
  return std::ranges::any_of(
      std::array{"rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", "coder.version",
                 "EncDecAttention.relative_attention_bias.weight"},
      [&](const char* ending) { return name.ends_with(ending); });
}

}  // namespace

bool BaseWeights::has_own_head() const {
  const StoredTensor* head = find({head_name()});
  if (!head) return false;
  for (const auto& [name, stored] : files_.tensors()) {
    if (name.ends_with("embed_tokens.weight") || name.ends_with("wte.weight") ||
        name.ends_with("shared.weight"))
      return stored.bytes != head->bytes;
  }
  return false;
}

at::ScalarType BaseWeights::dtype() const {
  const auto size = [&](const auto& entry) {
    return format_of(entry.first) == Format::kDense ? entry.second.bytes.size() : 0;
  };
  const StoredTensor& largest = std::ranges::max_element(files_.tensors(), {}, size)->second;
  return weight_of({{largest.name, largest.dtype, {0}}}, {0}).scalar_type();
}

std::string BaseWeights::fingerprint() const {
  std::string starts;
  for (const auto& [name, stored] : files_.tensors()) starts += stored.bytes.substr(0, 4096);
  return sha256(starts);
}

Format BaseWeights::format_of(const std::string& weight) const {
  return stored_format(files_.tensors(), weight);
}

std::vector<std::string> BaseWeights::names_for(const Model& model, const Parameter& parameter,
                                                std::size_t part) const {
  const Parameter& embeddings = *model.layers().decoder.tokens.table;
  std::vector<std::string> names = {parameter.parts[part].name};
  const bool is_head = names.front() == head_name();
  if (tied_ && is_head) names.push_back(embeddings.parts.front().name);
  for (const std::string& alias : (tied_ && is_head ? embeddings : parameter).aliases)
    names.push_back(alias);
  for (const std::string& name : std::vector(names)) names.push_back(short_form(name));
  if (tied_ && &parameter == &embeddings) names.push_back(head_name());
  return names;
}

const StoredTensor* BaseWeights::find(const std::vector<std::string>& names) const {
  for (const std::string& name : names) {
    if (files_.tensors().contains(name)) return &files_.tensors().at(name);
  }
  return nullptr;
}

void BaseWeights::check(const Model& model) const {
  Problems problems;
  std::set<std::string> expected;
  for (const Parameter& parameter : model.parameters().all()) {
    for (std::size_t part = 0; part < parameter.parts.size() && !parameter.added; ++part) {
      const std::vector<std::string> names = names_for(model, parameter, part);
      expected.insert(names.begin(), names.end());
      const StoredTensor* stored = find(names);
      if (!stored && !parameter.constant)
        problems.add("{} lacks {}", files_.source(), names.front());
      if (stored && format_of(stored->name) == Format::kDense)
        problems.collect([&] { check_shape(*stored, parameter.stored_shape(part)); });
      for (const std::string& alias : parameter.aliases) {
        if (const StoredTensor* other = find({alias}); other && other->bytes != stored->bytes)
          problems.add("{}: {} differs from {}, which it should share", files_.source(), alias,
                       stored->name);
      }
    }
  }
  for (const auto& [name, stored] : files_.tensors()) {
    if (!expected.contains(name) && !is_leftover(name, model.config()))
      problems.add("{} holds {}, which the config does not account for", files_.source(), name);
  }
  problems.refuse_if_any();
}

Tensor BaseWeights::read_dense(const Model& model, const Parameter& parameter,
                               std::size_t part) const {
  files_.release();
  note_progress();
  const std::vector<std::int64_t> shape = parameter.stored_shape(part);
  const StoredTensor* stored = find(names_for(model, parameter, part));
  return stored ? weight_of(*stored, shape) : at::zeros(shape);
}

void BaseWeights::fill(const ops::PackedRows& rows, const Model& model, const Parameter& parameter,
                       std::size_t part, at::ScalarType dtype) const {
  const std::string& name = parameter.parts[part].name;
  if (format_of(name) != Format::kDense) {
    files_.release();
    note_progress();
    return load_packed(files_.tensors(), name, rows);
  }
  const Tensor matrix = read_dense(model, parameter, part);
  rows.assign((parameter.transposed ? matrix.t() : matrix).contiguous(), dtype);
}

Tensor BaseWeights::read(const Model& model, const Parameter& parameter, std::size_t part,
                         at::ScalarType dtype) const {
  if (parameter.packed.empty()) return read_dense(model, parameter, part);
  ops::PackedRows rows = parameter.packed[part];
  rows.place_alone(at::kCPU, dtype);
  fill(rows, model, parameter, part, dtype);
  const Tensor matrix = ops::expand({rows}, dtype);
  return parameter.transposed ? matrix.t() : matrix;
}

void BaseWeights::load_into(const Model& model, at::ScalarType dtype, bool only_trained) const {
  Problems problems;
  auto view = model.parameters().views().begin();
  for (const Parameter& parameter : model.parameters().all()) {
    for (std::size_t part = 0; part < parameter.parts.size(); ++part) {
      const Tensor target =
          parameter.packed.empty() ? model.parameters().values(*view++) : Tensor();
      if (parameter.added || (only_trained && !parameter.trained)) continue;
      problems.collect([&] {
        if (!target.defined()) return fill(parameter.packed[part], model, parameter, part, dtype);
        target.copy_(read_dense(model, parameter, part));
      });
    }
  }
  files_.release();
  problems.refuse_if_any();
}

}  // namespace hone::models
