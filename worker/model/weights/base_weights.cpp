#include "worker/model/weights/base_weights.h"

#include <ATen/Parallel.h>

#include <set>

#include "arch/modules.h"
#include "common/base/hash.h"
#include "common/base/progress.h"
#include "worker/model/weights/stored_nf4.h"
#include "worker/ops/random.h"

namespace hone::models {
namespace {

using Format = ops::PackedRows::Format;

// A model that was saved without its head lacks the first part of each name.
std::string short_form(const std::string& name) { return name.substr(name.find('.') + 1); }

std::vector<std::string> with_short_forms(std::vector<std::string> names) {
  for (const std::string& name : std::vector(names)) names.push_back(short_form(name));
  return names;
}

std::string first_part(const std::string& path) { return path.substr(0, path.find('.')); }

// As torch starts a linear layer, but with a bias of zero.
Tensor drawn(const Parameter& parameter, std::uint64_t seed) {
  Tensor values = at::zeros(parameter.stored_shape(0));
  if (parameter.columns == 0) return values;
  const double bound = 1 / std::sqrt(parameter.columns);
  return values.uniform_(-bound, bound,
                         ops::generator_for(ops::derive(seed, parameter.parts.front().name)));
}

}  // namespace

BaseWeights::BaseWeights(const fs::path& folder, arch::Architecture model,
                         const std::optional<NewTower>& new_tower)
    : model_(std::move(model)), new_tower_(new_tower) {
  if (new_tower) {
    add_stack(folder, model_.decoder());
    add_stack(new_tower->folder, *model_.find(arch::Role::kTower));
  } else {
    for (const auto& [name, stored] : files_.emplace_back(folder, "model").tensors())
      add(model_.files.path_of(name), stored);
  }
  own_ = tensors_;
}

void BaseWeights::add(const std::string& path, StoredTensor stored) {
  stored.name = path;
  if (!tensors_.emplace(path, std::move(stored)).second)
    refuse("the model holds {} under two names", path);
}

// A tower's folder may hold much else, such as the text encoder of CLIP.
void BaseWeights::add_stack(const fs::path& folder, const arch::Stack& stack) {
  std::set<std::string> wanted;
  for (const arch::Module& module : arch::modules_of(model_)) {
    if (module.path().starts_with(stack.path + "."))
      wanted.insert(first_part(module.path().substr(stack.path.size() + 1)));
  }
  for (const auto& [name, stored] : files_.emplace_back(folder, "model").tensors()) {
    const std::string inner = first_part(name) == stack.path_alone ? short_form(name) : name;
    if (name == head_name()) {
      add(name, stored);
    } else if (arch::is_text(stack.role) || wanted.contains(first_part(inner))) {
      add(arch::join_path(stack.path, inner), stored);
    }
  }
}

bool BaseWeights::is_leftover(const std::string& name) const {
  if (model_.stored_in_4_bits && describes_packed_weight(name)) return true;
  return std::ranges::any_of(model_.files.leftovers,
                             [&](const std::string& end) { return name.ends_with(end); });
}

void BaseWeights::take_vocabulary_from(const fs::path& adapter) {
  TensorFiles files(adapter, "adapter_model");
  const std::size_t known = replaced_.size();
  for (auto [name, stored] : files.tensors()) {
    const std::optional<std::string> path = model_.vocabulary_tensor(name);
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
  return new_tower_ && parameter.role == arch::Role::kProjector;
}

bool BaseWeights::has_grown(const StoredTensor& stored, const Parameter& parameter) const {
  return new_tower_ && parameter.unit == 0 && stored.shape.size() == 2 &&
         stored.shape[0] < parameter.rows();
}

at::ScalarType BaseWeights::dtype_of(const Parameter& parameter, std::size_t part) const {
  const StoredTensor* stored = find(names_for(parameter, part));
  if (!stored || format_of(stored->name) != Format::kDense) return at::kFloat;
  return weight_of({{stored->name, stored->dtype, {0}}}, {0}).scalar_type();
}

bool BaseWeights::has_own_head() const {
  const StoredTensor* head = find({head_name()});
  const StoredTensor* table = find(with_short_forms(table_names()));
  return head && table && head->bytes != table->bytes;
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

std::vector<std::string> BaseWeights::table_names() const {
  std::vector<std::string> names = {model_.decoder().table_path() + ".weight"};
  for (const arch::Stack& stack : model_.stacks) {
    if (arch::is_text(stack.role) && stack.text_input().shared_as)
      names.push_back(arch::join_path(stack.path, stack.text_input().tokens.path) + ".weight");
  }
  return names;
}

std::vector<std::string> BaseWeights::names_for(const Parameter& parameter,
                                                std::size_t part) const {
  const std::string& own = parameter.parts[part].name;
  const std::vector<std::string> table = table_names();
  const bool is_table = own == table.front();
  std::vector<std::string> names = is_table ? table : std::vector{own};
  if (model_.head.is_tied && own == head_name())
    names.insert(names.end(), table.begin(), table.end());
  names = with_short_forms(names);
  if (model_.head.is_tied && is_table) names.push_back(head_name());
  return names;
}

const StoredTensor* BaseWeights::find(const std::vector<std::string>& names) const {
  for (const std::string& name : names) {
    if (tensors_.contains(name)) return &tensors_.at(name);
  }
  return nullptr;
}

void BaseWeights::check(const Parameters& parameters) const {
  Problems problems;
  const std::string& source = files_.front().source();
  std::set<std::string> expected;
  for (const Parameter& parameter : parameters.all()) {
    for (std::size_t part = 0; part < parameter.parts.size() && !parameter.is_added(); ++part) {
      const std::vector<std::string> names = names_for(parameter, part);
      expected.insert(names.begin(), names.end());
      const StoredTensor* stored = find(names);
      if (!stored && !parameter.is_constant() && !is_drawn(parameter))
        problems.add("{} lacks {}", source, names.front());
      if (stored && format_of(stored->name) == Format::kDense && !has_grown(*stored, parameter))
        problems.collect([&] { check_shape(*stored, parameter.stored_shape(part)); });
      for (const std::string& module : parameter.module->aliases) {
        const std::string alias = module + ".weight";
        if (const StoredTensor* other = find({alias}); other && other->bytes != stored->bytes)
          problems.add("{}: {} differs from {}, which it should share", source, alias,
                       stored->name);
      }
    }
  }
  for (const auto& [name, stored] : tensors_) {
    if (!expected.contains(name) && !is_leftover(name))
      problems.add("{} holds {}, which the config does not account for", source, name);
  }
  problems.refuse_if_any();
}

Tensor BaseWeights::read_dense(const Parameter& parameter, std::size_t part) const {
  release();
  note_progress();
  const std::vector<std::int64_t> shape = parameter.stored_shape(part);
  const StoredTensor* stored = find(names_for(parameter, part));
  if (!stored) return is_drawn(parameter) ? drawn(parameter, new_tower_->seed) : at::zeros(shape);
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

void BaseWeights::fill(const ops::KernelPlan& plan, const ops::PackedRows& rows,
                       const Parameter& parameter, std::size_t part, at::ScalarType dtype) const {
  const std::string& name = parameter.parts[part].name;
  if (format_of(name) != Format::kDense) {
    release();
    note_progress();
    return load_packed(tensors_, name, rows);
  }
  const Tensor matrix = read_dense(parameter, part);
  rows.assign(plan, (parameter.transposed ? matrix.t() : matrix).contiguous(), dtype);
}

Tensor BaseWeights::read(const Parameter& parameter, std::size_t part, at::ScalarType dtype) const {
  if (parameter.packed.empty()) return read_dense(parameter, part);
  ops::PackedRows rows = parameter.packed[part];
  rows.place_alone(at::kCPU, dtype);
  const ops::KernelPlan on_host;
  fill(on_host, rows, parameter, part, dtype);
  const Tensor matrix = ops::expand(on_host, {rows}, dtype);
  return parameter.transposed ? matrix.t() : matrix;
}

void BaseWeights::load_into(const Parameters& parameters, at::ScalarType dtype,
                            bool only_trained) const {
  Problems problems;

  for (std::size_t unit = 0; unit < parameters.units().size(); ++unit) {
    const auto is_wanted = [&](const Parameter& parameter) {
      return parameter.unit == unit && !parameter.is_added() && !parameter.is_unused() &&
             (parameter.trained || !only_trained);
    };
    parameters.fill_frozen(parameters.units()[unit], [&] {
      for (const View& view : parameters.views()) {
        if (is_wanted(*view.parameter))
          problems.collect(
              [&] { parameters.assign(view, read_dense(*view.parameter, view.part)); });
      }
      for (const Parameter& parameter : parameters.all()) {
        for (std::size_t part = 0; part < parameter.packed.size() && is_wanted(parameter); ++part)
          problems.collect(
              [&] { fill(parameters.plan(), parameter.packed[part], parameter, part, dtype); });
      }
    });
  }
  release();
  problems.refuse_if_any();
}

}  // namespace hone::models
