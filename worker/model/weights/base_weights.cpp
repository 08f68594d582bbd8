#include "worker/model/weights/base_weights.h"

#include <ATen/Parallel.h>

#include <set>

#include "common/base/hash.h"
#include "common/base/progress.h"
#include "worker/model/weights/llava_names.h"
#include "worker/model/weights/stored_nf4.h"
#include "worker/ops/random.h"

namespace hone::models {
namespace {

using Format = ops::PackedRows::Format;

std::string head_name() { return std::string(arch::kHeadModule) + ".weight"; }

// A model that was saved without its head lacks the first part of each name.
std::string short_form(const std::string& name) { return name.substr(name.find('.') + 1); }

// Older versions of transformers saved these beside the weights.
bool is_leftover(const std::string& name, const arch::ModelConfig& config) {
  if (config.positions == arch::Positions::kSinusoidal && name.ends_with("embed_positions.weight"))
    return true;
  if (config.stored_in_4_bits && describes_packed_weight(name)) return true;
  return std::ranges::any_of(
      std::array{"rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", "coder.version",
                 "embeddings.position_ids", "EncDecAttention.relative_attention_bias.weight"},
      [&](const char* ending) { return name.ends_with(ending); });
}

// As torch starts a linear layer, but with a bias of zero.
Tensor drawn(const Parameter& parameter, std::uint64_t seed) {
  Tensor values = at::zeros(parameter.stored_shape(0));
  if (parameter.columns == 0) return values;
  const double bound = 1 / std::sqrt(parameter.columns);
  return values.uniform_(-bound, bound,
                         ops::generator_for(ops::derive(seed, parameter.parts.front().name)));
}

}  // namespace

BaseWeights::BaseWeights(const fs::path& folder, const arch::ModelConfig& config,
                         const std::optional<NewLlava>& fresh)
    : fresh_(fresh), tied_(config.tied_embeddings) {
  const auto add = [&](const std::string& path, StoredTensor stored) {
    stored.name = path;
    if (!tensors_.emplace(path, std::move(stored)).second)
      refuse("the model holds {} under two names", path);
  };
  for (const auto& [name, stored] : files_.emplace_back(folder, "model").tensors())
    add(fresh           ? path_from_language_model(name)
        : config.vision ? path_in_llava(name)
                        : name,
        stored);
  if (fresh) {
    for (const auto& [name, stored] : files_.emplace_back(fresh->tower, "model").tensors()) {
      if (const auto path = path_from_tower(name)) add(*path, stored);
    }
  }
  own_ = tensors_;
}

void BaseWeights::take_vocabulary_from(const fs::path& adapter) {
  TensorFiles files(adapter, "adapter_model");
  const std::size_t known = replaced_.size();
  for (auto [name, stored] : files.tensors()) {
    const std::optional<std::string> path = arch::vocabulary_tensor(name);
    if (!path) continue;
    // A base that was saved without its head has shorter names.
    stored.name = own_.contains(short_form(*path)) ? short_form(*path) : *path;
    tensors_[stored.name] = stored;
    replaced_.insert(*path);
  }
  if (replaced_.size() > known) files_.push_back(std::move(files));
}

void BaseWeights::release() const {
  for (const TensorFiles& files : files_) files.release();
}

std::string BaseWeights::identity() const {
  std::string all;
  for (const TensorFiles& files : files_) all += files.identity();
  return all;
}

bool BaseWeights::is_drawn(const Parameter& parameter) const {
  return fresh_ && parameter.component == arch::Component::kProjector;
}

bool BaseWeights::has_grown(const StoredTensor& stored, const Parameter& parameter) const {
  return fresh_ && parameter.unit == 0 && stored.shape.size() == 2 &&
         stored.shape[0] < parameter.rows();
}

at::ScalarType BaseWeights::dtype_of(const Model& model, const Parameter& parameter,
                                     std::size_t part) const {
  const StoredTensor* stored = find(names_for(model, parameter, part));
  if (!stored || format_of(stored->name) != Format::kDense) return at::kFloat;
  return weight_of({{stored->name, stored->dtype, {0}}}, {0}).scalar_type();
}

bool BaseWeights::has_own_head() const {
  const StoredTensor* head = find({head_name()});
  if (!head) return false;
  for (const auto& [name, stored] : tensors_) {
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
  const StoredTensor& largest = std::ranges::max_element(tensors_, {}, size)->second;
  return weight_of({{largest.name, largest.dtype, {0}}}, {0}).scalar_type();
}

std::string BaseWeights::whole_hash() const {
  constexpr std::size_t kPiece = 32 << 20;
  std::vector<std::string_view> pieces;
  for (const auto& [name, stored] : own_) {
    for (std::size_t at = 0; at < stored.bytes.size(); at += kPiece)
      pieces.push_back(stored.bytes.substr(at, kPiece));
  }
  std::vector<std::string> hashes(pieces.size());
  at::parallel_for(0, std::ssize(pieces), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t index = begin; index < end; ++index) {
      hashes[index] = sha256(pieces[index]);
      release();
      note_progress();
    }
  });
  return sha256(fmt::to_string(fmt::join(hashes, "")));
}

std::string BaseWeights::hash_of_starts() const {
  std::string starts;
  for (const auto& [name, stored] : own_) starts += stored.bytes.substr(0, 4096);
  return sha256(starts);
}

Format BaseWeights::format_of(const std::string& weight) const {
  return stored_format(tensors_, weight);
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
    if (tensors_.contains(name)) return &tensors_.at(name);
  }
  return nullptr;
}

void BaseWeights::check(const Model& model) const {
  Problems problems;
  const std::string& source = files_.front().source();
  std::set<std::string> expected;
  for (const Parameter& parameter : model.parameters().all()) {
    for (std::size_t part = 0; part < parameter.parts.size() && !parameter.added; ++part) {
      const std::vector<std::string> names = names_for(model, parameter, part);
      expected.insert(names.begin(), names.end());
      const StoredTensor* stored = find(names);
      if (!stored && !parameter.constant && !is_drawn(parameter))
        problems.add("{} lacks {}", source, names.front());
      if (stored && format_of(stored->name) == Format::kDense && !has_grown(*stored, parameter))
        problems.collect([&] { check_shape(*stored, parameter.stored_shape(part)); });
      for (const std::string& alias : parameter.aliases) {
        if (const StoredTensor* other = find({alias}); other && other->bytes != stored->bytes)
          problems.add("{}: {} differs from {}, which it should share", source, alias,
                       stored->name);
      }
    }
  }
  for (const auto& [name, stored] : tensors_) {
    if (!expected.contains(name) && !is_leftover(name, model.config()))
      problems.add("{} holds {}, which the config does not account for", source, name);
  }
  problems.refuse_if_any();
}

Tensor BaseWeights::read_dense(const Model& model, const Parameter& parameter,
                               std::size_t part) const {
  release();
  note_progress();
  const std::vector<std::int64_t> shape = parameter.stored_shape(part);
  const StoredTensor* stored = find(names_for(model, parameter, part));
  if (!stored) return is_drawn(parameter) ? drawn(parameter, fresh_->seed) : at::zeros(shape);
  if (const Format format = format_of(stored->name); format != Format::kDense) {
    ops::PackedRows rows{format, shape.front(), shape.back()};
    rows.place_alone(at::kCPU, at::kFloat);
    load_packed(tensors_, stored->name, rows);
    return ops::expand(ops::KernelPlan(), {rows}, at::kFloat);
  }
  if (!has_grown(*stored, parameter)) return weight_of(*stored, shape);
  const Tensor old = weight_of(*stored, {stored->shape[0], shape[1]});
  return at::cat(
      {old,
       old.mean(0, true, at::kFloat).to(old.scalar_type()).expand({shape[0] - old.size(0), -1})});
}

void BaseWeights::fill(const ops::KernelPlan& plan, const ops::PackedRows& rows, const Model& model,
                       const Parameter& parameter, std::size_t part, at::ScalarType dtype) const {
  const std::string& name = parameter.parts[part].name;
  if (format_of(name) != Format::kDense) {
    release();
    note_progress();
    return load_packed(tensors_, name, rows);
  }
  const Tensor matrix = read_dense(model, parameter, part);
  rows.assign(plan, (parameter.transposed ? matrix.t() : matrix).contiguous(), dtype);
}

Tensor BaseWeights::read(const Model& model, const Parameter& parameter, std::size_t part,
                         at::ScalarType dtype) const {
  if (parameter.packed.empty()) return read_dense(model, parameter, part);
  ops::PackedRows rows = parameter.packed[part];
  rows.place_alone(at::kCPU, dtype);
  const ops::KernelPlan on_host;
  fill(on_host, rows, model, parameter, part, dtype);
  const Tensor matrix = ops::expand(on_host, {rows}, dtype);
  return parameter.transposed ? matrix.t() : matrix;
}

void BaseWeights::load_into(const Model& model, at::ScalarType dtype, bool only_trained) const {
  Problems problems;
  const Parameters& parameters = model.parameters();
  for (std::size_t unit = 0; unit < parameters.units().size(); ++unit) {
    const auto is_wanted = [&](const Parameter& parameter) {
      return parameter.unit == unit && !parameter.added && !parameter.idle &&
             (parameter.trained || !only_trained);
    };
    parameters.fill_frozen(parameters.units()[unit], [&] {
      for (const View& view : parameters.views()) {
        if (is_wanted(*view.parameter))
          problems.collect(
              [&] { parameters.assign(view, read_dense(model, *view.parameter, view.part)); });
      }
      for (const Parameter& parameter : parameters.all()) {
        for (std::size_t part = 0; part < parameter.packed.size() && is_wanted(parameter); ++part)
          problems.collect(
              [&] { fill(model.plan(), parameter.packed[part], model, parameter, part, dtype); });
      }
    });
  }
  release();
  problems.refuse_if_any();
}

}  // namespace hone::models
