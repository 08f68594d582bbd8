#include "data/prepare/stored_model.h"

#include <algorithm>

#include "arch/families/families.h"
#include "arch/modules.h"
#include "arch/trained.h"
#include "common/formats/model_folder.h"
#include "common/spec/resolve.h"
#include "data/prepare/cambrian_description.h"

namespace hone::data {
namespace {

bool has_weights(const fs::path& folder, const char* stem) {
  return std::ranges::all_of(shard_names(folder, stem),
                             [&](const std::string& name) { return fs::exists(folder / name); });
}

arch::WeightFolders weight_folders(const Task& task) {
  arch::WeightFolders folders{.model = task.inputs().at(spec::kModelKey),
                              .is_language_model = starts_new_model(task),
                              .connector = find_input(task, spec::kConnectorKey)};
  if (const auto tower = find_input(task, spec::kTowerKey)) folders.towers[0] = *tower;
  for (const std::size_t number :
       outside_towers(task.job().spec(), folders.model) | std::views::keys)
    folders.towers[number] = task.inputs().at(spec::tower_key(number));
  return folders;
}

// Random weights that nothing trains or saves would give scores that mean nothing.
void check_head(const arch::StoredWeights& weights, const v1::JobSpec& spec,
                const std::optional<arch::LoraConfig>& lora) {
  for (const arch::Module& module : arch::modules_of(weights.model())) {
    if (!module.in_score_head || !weights.is_new(module) || arch::is_trained(module, spec, lora))
      continue;
    refuse("the model has no {} for these labels, and {}", module.path(),
           lora ? "the adapter's modules_to_save do not hold it" : "the job does not train one");
  }
}

}  // namespace

arch::StoredWeights open_weights(const Task& task, const arch::Architecture& model,
                                 const std::optional<arch::LoraConfig>& lora) {
  const auto adapter = find_input(task, spec::kAdapterKey);
  const bool brings_vocabulary =
      adapter &&
      model.vocab_size() != arch::read_architecture(model_description(task)).vocab_size();
  arch::WeightFolders folders = weight_folders(task);
  if (brings_vocabulary) folders.adapter_with_vocabulary = adapter;
  arch::StoredWeights weights(folders, model);
  weights.check();
  check_head(weights, task.job().spec(), lora);
  return weights;
}

bool has_terms_for_towers(const Task& task, const arch::Architecture& model,
                          const arch::LoraConfig& lora) {
  const TensorFiles files(task.inputs().at(spec::kAdapterKey), kAdapterStem);
  for (const arch::Module& module : arch::modules_of(model)) {
    for (const arch::Module::Part& part : module.parts) {
      if (!arch::is_text(module.role) && lora.adapts(module, part) &&
          !files.tensors().contains(arch::kPeftPrefix + part.path + arch::kDownSuffix))
        return false;
    }
  }
  return true;
}

void check_weights(const Task& task, const arch::Architecture& model,
                   const std::optional<arch::LoraConfig>& lora) {
  const arch::WeightFolders folders = weight_folders(task);
  const auto is_here = [](const fs::path& folder) { return has_weights(folder, kModelStem); };
  if (is_here(folders.model) && is_here(folders.connector.value_or(folders.model)) &&
      std::ranges::all_of(folders.towers | std::views::values, is_here))
    open_weights(task, model, lora);
  for (const char* key : {spec::kAdapterKey, spec::kResumeKey}) {
    const auto folder = find_input(task, key);
    if (lora && folder && has_weights(*folder, kAdapterStem))
      arch::check_low_rank_shapes(*folder, model, *lora);
  }
}

}  // namespace hone::data
