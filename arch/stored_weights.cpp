#include "arch/stored_weights.h"

#include <algorithm>

#include "arch/modules.h"
#include "common/formats/model_folder.h"

namespace hone::arch {
namespace {

// A model that was saved without its head lacks the first part of each name.
std::string short_form(const std::string& name) { return name.substr(name.find('.') + 1); }

std::vector<std::string> with_short_forms(std::vector<std::string> names) {
  for (const std::string& name : std::vector(names)) names.push_back(short_form(name));
  return names;
}

std::string first_part(const std::string& path) { return path.substr(0, path.find('.')); }

bool is_connector(const Module& module) {
  return module.role == Role::kProjector || module.role == Role::kAggregator;
}

std::vector<TensorHeader> tensors_in_mxfp4(const Module& module) {
  if (module.columns % kMxfp4Block != 0)
    refuse("{} cannot be in mxfp4, as {} does not divide its width", module.path(), kMxfp4Block);
  const std::int64_t outputs = module.parts.front().rows / module.experts;
  const std::int64_t blocks = module.columns / kMxfp4Block;
  return {{module.path() + kMxfp4Codes, "U8", {module.experts, outputs, blocks, kMxfp4Block / 2}},
          {module.path() + kMxfp4Scales, "U8", {module.experts, outputs, blocks}}};
}

}  // namespace

StoredWeights::StoredWeights(const WeightFolders& folders, Architecture model)
    : model_(std::move(model)),
      is_language_model_(folders.is_language_model),
      draws_connector_(is_language_model_ && !folders.connector) {
  const fs::path& folder = folders.model;
  if (is_language_model_) {
    add_stack(folder, model_.decoder());
  } else {
    for (const auto& [name, stored] : files_.emplace_back(folder, kModelStem).tensors()) {
      const std::string path = model_.files.path_of(name);
      add(path, stored);
      if (model_.files.carries(path) && !is_leftover(path)) carried_[path] = name;
    }
  }
  for (const auto& [number, own_folder] : folders.towers) {
    const Stack& tower = model_.stacks.at(number);
    const auto next = tensors_.lower_bound(tower.path + ".");
    if (next == tensors_.end() || !next->first.starts_with(tower.path + "."))
      add_stack(own_folder, tower);
  }
  if (folders.connector) add_connector(*folders.connector);
  own_ = tensors_;
  if (model_.gives_scores) drop_head_of_other_labels();
  if (folders.adapter_with_vocabulary) take_vocabulary_from(*folders.adapter_with_vocabulary);
}

void StoredWeights::add(const std::string& path, StoredTensor stored) {
  stored.name = path;
  if (!tensors_.emplace(path, std::move(stored)).second)
    refuse("the model holds {} under two names", path);
}

// A tower's folder may hold much else, such as the text encoder of CLIP.
void StoredWeights::add_stack(const fs::path& folder, const Stack& stack) {
  std::set<std::string> wanted;
  for (const Module& module : modules_of(model_)) {
    if (module.path().starts_with(stack.path + "."))
      wanted.insert(first_part(module.path().substr(stack.path.size() + 1)));
  }
  for (const auto& [name, stored] : files_.emplace_back(folder, kModelStem).tensors()) {
    const std::string inner = first_part(name) == stack.path_alone ? short_form(name) : name;
    if (name == head_name()) {
      add(name, stored);
    } else if (is_text(stack.role) || wanted.contains(first_part(inner))) {
      add(join_path(stack.path, inner), stored);
    }
  }
}

// The folder may hold a whole model.
void StoredWeights::add_connector(const fs::path& folder) {
  const StoredTensors& stored = files_.emplace_back(folder, kModelStem).tensors();
  for (const Module& module : modules_of(model_)) {
    if (!is_connector(module)) continue;
    for (const TensorHeader& wanted : tensors_of(module)) {
      if (!stored.contains(wanted.name))
        refuse("pretrain_mm_mlp_adapter lacks {}; give the keys that it was trained with",
               wanted.name);
      add(wanted.name, stored.at(wanted.name));
    }
  }
  for (const std::string& name : stored | std::views::keys) {
    const bool is_of_connector =
        name.starts_with("model.mm_") || name.starts_with("model.vision_s");
    if (is_of_connector && !tensors_.contains(name))
      refuse("pretrain_mm_mlp_adapter also has {}; give the keys that it was trained with", name);
  }
}

void StoredWeights::take_vocabulary_from(const fs::path& adapter) {
  TensorFiles files(adapter, kAdapterStem);
  for (auto [name, stored] : files.tensors()) {
    const std::optional<std::string> path = model_.vocabulary_tensor(name);
    if (!path) continue;
    // A base that was saved without its head has shorter names.
    stored.name = own_.contains(short_form(*path)) ? short_form(*path) : *path;
    tensors_[stored.name] = stored;
    replaced_.insert(*path);
  }
  if (!replaced_.empty()) files_.push_back(std::move(files));
}

void StoredWeights::drop_head_of_other_labels() {
  const StoredTensor* head = first_of({head_name()});
  if (!head || head->shape.size() != 2) return;
  if (head->shape.front() == model_.head_outputs() && !model_.score_head->replaces_stored) return;
  tensors_.erase(head_name());
  tensors_.erase(model_.head.path + ".bias");
}

bool StoredWeights::is_leftover(const std::string& name) const {
  const auto is_of_head = [&](const std::string& start) { return name.starts_with(start); };
  if (std::ranges::any_of(model_.files.other_heads, is_of_head)) return true;
  const auto describes_a_weight = [&](const char* ending) {
    return name.ends_with(std::string(".weight") + ending);
  };
  constexpr std::array kOf4Bits = {".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map",
                                   kQuantState};
  if (model_.stored_in_4_bits && std::ranges::any_of(kOf4Bits, describes_a_weight)) return true;
  return std::ranges::any_of(model_.files.leftovers,
                             [&](const std::string& end) { return name.ends_with(end); });
}

void StoredWeights::release() const {
  for (const TensorFiles& files : files_) files.release();
}

std::string StoredWeights::identity() const {
  std::string all;
  for (const TensorFiles& files : files_) all += files.identity();
  if (const NewTokens& added = model_.new_tokens; added.end_of_fresh > 0)
    all += fmt::format(" {} {}", added.first_fresh, added.end_of_fresh);
  return all;
}

bool StoredWeights::is_in_4_bits(const std::string& weight) const {
  return tensors_.contains(weight + ".absmax");
}

bool StoredWeights::is_new(const Module& module) const {
  if (module.in_score_head) return !find(module.weight_name(module.parts.front()));
  return draws_connector_ && is_connector(module);
}

bool StoredWeights::has_grown(const StoredTensor& stored, const Module& module) const {
  if (stored.shape.size() != 2) return false;
  const NewTokens& added = model_.new_tokens;
  const bool is_bias = model_.head.bias && module.path() == model_.head.bias->path;
  const std::int64_t rows = stored.shape[is_bias ? 1 : 0];
  return (is_bias || model_.is_vocabulary(module)) && rows < model_.vocab_size() &&
         (is_language_model_ || (added.end_of_fresh > 0 && rows >= added.first_fresh));
}

bool StoredWeights::has_own_head() const {
  const StoredTensor* head = first_of({head_name()});
  const StoredTensor* table = first_of(with_short_forms(table_names()));
  return head && table && head->bytes != table->bytes;
}

std::vector<std::string> StoredWeights::table_names() const {
  std::vector<std::string> names = {model_.decoder().table_path() + ".weight"};
  for (const Stack& stack : model_.stacks) {
    if (is_text(stack.role) && stack.text_input().shared_as)
      names.push_back(join_path(stack.path, stack.text_input().tokens.path) + ".weight");
  }
  return names;
}

std::vector<std::string> StoredWeights::names_for(const std::string& name) const {
  const std::vector<std::string> table = table_names();
  const bool is_table = name == table.front();
  std::vector<std::string> names = is_table ? table : std::vector{name};
  if (model_.head.is_tied && name == head_name())
    names.insert(names.end(), table.begin(), table.end());
  names = with_short_forms(names);
  if (model_.head.is_tied && is_table) names.push_back(head_name());
  return names;
}

const StoredTensor* StoredWeights::first_of(const std::vector<std::string>& names) const {
  for (const std::string& name : names) {
    if (tensors_.contains(name)) return &tensors_.at(name);
  }
  return nullptr;
}

const StoredTensor* StoredWeights::find(const std::string& name) const {
  return first_of(names_for(name));
}

std::vector<TensorHeader> StoredWeights::pieces_of(const Module& module) const {
  std::vector<TensorHeader> pieces;
  if (module.pieces.empty() || find(module.path())) return pieces;
  const std::int64_t rows = module.parts.front().rows / module.experts / std::ssize(module.pieces);
  for (std::int64_t expert = 0; expert < module.experts; ++expert) {
    for (const std::string& piece : module.pieces)
      pieces.push_back({fmt::format("{}.{}.{}.weight", parent_of(module.path()), expert, piece),
                        "",
                        {rows, module.columns}});
  }
  return pieces;
}

std::vector<TensorHeader> StoredWeights::tensors_of(const Module& module) const {
  if (module.kind == Module::Kind::kExperts && model_.has_mxfp4_experts)
    return tensors_in_mxfp4(module);
  std::vector<TensorHeader> tensors = pieces_of(module);
  if (!tensors.empty()) return tensors;
  for (const Module::Part& part : module.parts) {
    std::vector shape = {part.rows};
    if (module.columns > 0)
      shape.insert(module.transposed ? shape.begin() : shape.end(), module.columns);
    if (!module.shape.empty() || module.kind == Module::Kind::kBareTensor) shape = module.shape;
    tensors.push_back({module.weight_name(part), "", shape});
    if (module.has_bias) tensors.push_back({part.path + ".bias", "", std::vector{part.rows}});
  }
  return tensors;
}

void StoredWeights::check_tensor(const Module& module, const TensorHeader& wanted) const {
  const std::string& source = files_.front().source();
  const StoredTensor* stored = find(wanted.name);
  if (!stored && (module.is_optional || is_new(module))) return;
  if (!stored) refuse("{} lacks {}", source, wanted.name);
  if (is_in_4_bits(stored->name)) return;
  if (wanted.dtype.empty()) stored->check_is_floating_point();
  if (!wanted.dtype.empty() && stored->dtype != wanted.dtype)
    refuse("{} is {}, but {} is expected", stored->name, stored->dtype, wanted.dtype);
  if (!has_grown(*stored, module)) stored->check_shape(wanted.shape);
  for (const std::string& alias : module.aliases) {
    const StoredTensor* other = first_of({alias + ".weight"});
    if (other && other->bytes != stored->bytes)
      refuse("{}: {} differs from {}, which it should share", source, other->name, stored->name);
  }
}

void StoredWeights::check() const {
  Problems problems;
  std::set<std::string> expected;
  for (const Module& module : modules_of(model_)) {
    for (const TensorHeader& wanted : tensors_of(module)) {
      const std::vector<std::string> names = names_for(wanted.name);
      // A tied head is the table again, unless the files hold one of its own.
      const bool is_checked = module.is_tied && !has_own_head();
      expected.insert(names.begin(), names.end());
      if (!is_checked) problems.collect([&] { check_tensor(module, wanted); });
    }
  }
  for (const auto& [name, stored] : tensors_) {
    if (carried_.contains(name)) {
      if (!is_in_4_bits(name)) problems.collect([&] { stored.check_is_floating_point(); });
    } else if (!expected.contains(name) && !is_leftover(name))
      problems.add("{} holds {}, which the config does not account for", files_.front().source(),
                   name);
  }
  problems.refuse_if_any();
}

void check_low_rank_shapes(const fs::path& adapter, const Architecture& model,
                           const LoraConfig& lora) {
  const TensorFiles files(adapter, kAdapterStem);
  Problems problems;
  const auto check = [&](const std::string& path, const std::vector<std::int64_t>& shape) {
    const auto found = files.tensors().find(kPeftPrefix + path);
    if (found != files.tensors().end()) problems.collect([&] { found->second.check_shape(shape); });
  };
  for (const Module& module : modules_of(model)) {
    for (const Module::Part& part : module.parts) {
      if (!lora.adapts(module, part)) continue;
      const LoraTerm term = lora.term_for(module, part);
      check(term.path + kDownSuffix, term.down_shape);
      check(term.path + kUpSuffix, term.up_shape);
      check(term.path + kMagnitudeSuffix, {part.rows});
    }
    if (const auto* tokens = lora.tokens_of(module))
      check(module.path() + kTokenRowsSuffix, {std::ssize(*tokens), module.columns});
  }
  problems.refuse_if_any();
}

}  // namespace hone::arch
