#include "data/prepare/frozen_models.h"

#include "arch/plan/generation.h"
#include "arch/plan/kernel_choice.h"
#include "arch/plan/resident.h"
#include "arch/plan/sharing.h"
#include "common/formats/model_folder.h"
#include "common/spec/resolve.h"
#include "data/prepare/cambrian_description.h"
#include "data/prepare/job_model.h"
#include "data/prepare/new_tokens.h"
#include "data/prepare/stored_model.h"
#include "data/tokenizers/any_tokenizer.h"

namespace hone::data {
namespace {

Task frozen_task(const Task& task, const std::string& name, const fs::path& model,
                 const std::optional<fs::path>& adapter) {
  const v1::JobSpec& given = task.job().spec();
  Task frozen = task;
  frozen.clear_inputs();
  v1::JobSpec& spec = *frozen.mutable_job()->mutable_spec() = {};
  spec.set_model_name_or_path(name);
  spec.set_dtype(given.dtype());
  spec.set_kernels(given.kernels());
  // No timing chooses its kernels, as a checkpoint does not record them.
  spec.set_full_determinism(true);
  (*frozen.mutable_inputs())[spec::kModelKey] = model;
  if (!adapter) return frozen;
  spec.set_adapter_name_or_path(name);
  (*frozen.mutable_inputs())[spec::kAdapterKey] = *adapter;
  if (const auto base = read_training_base(*adapter); base && given.dtype() != "fp8") {
    spec.set_load_in_4bit(base->load_in_4bit());
    spec.set_load_in_8bit(base->load_in_8bit());
    spec.set_use_bnb_nested_quant(base->use_bnb_nested_quant());
  }
  return frozen;
}

std::optional<Task> named_task(const Task& task, const char* key, const std::string& name) {
  if (name.empty()) return std::nullopt;
  const fs::path own = task.inputs().at(key);
  const auto base = find_input(task, base_key(key));
  return frozen_task(task, name, base.value_or(own), base ? std::optional(own) : std::nullopt);
}

// Tokens that either tokenizer lacks or holds special may differ, as between a base and its chat
// model.
void check_same_tokens(const AnyTokenizer& ours, const AnyTokenizer& theirs, std::int64_t count) {
  for (std::int32_t id = 0; ours.has_words() && theirs.has_words() && id < count; ++id) {
    const std::string own = ours.text_of({&id, 1});
    const std::string other = theirs.text_of({&id, 1});
    if (own != other && !own.empty() && !other.empty())
      refuse(
          "it needs the student's tokenizer, but its token {} is {:?}, and the student's is {:?}",
          id, other, own);
  }
}

void check_teacher(const Task& task, const arch::Architecture& student, const Task& own,
                   const arch::Architecture& teacher) {
  if (teacher.gives_scores || teacher.seq2seq || teacher.vision)
    refuse("it must be a decoder that reads and writes text");
  if (teacher.vocab_size() != student.vocab_size())
    refuse("it has {} tokens, and the student has {}; they need the same vocabulary",
           teacher.vocab_size(), student.vocab_size());
  if (teacher.limits_positions() &&
      teacher.context <
          (task.job().spec().has_max_length() ? task.job().spec().max_length() : student.context))
    refuse("it has only {0} positions; set max_length to {0}", teacher.context);
  if (task.job().spec().share_prefixes() &&
      arch::Sharing::of(teacher).longest_short != arch::Sharing::of(student).longest_short)
    refuse(
        "its longrope switches at another length than the student's; set share_prefixes to false");
  check_same_tokens({text_folder_of(task), student.tokenizer},
                    {text_folder_of(own), teacher.tokenizer}, student.vocab_size());
}

void check_reward_model(const Task& own, const arch::Architecture& model) {
  if (!model.gives_scores || !model.score_head->is_in_files || model.head_outputs() != 1)
    refuse("it must give one score, as a result of method: reward does");
  if (!AnyTokenizer::can_spell(text_folder_of(own))) refuse("it has no tokenizer");
}

void add_memory(const Task& own, const arch::Architecture& model, v1::Summary& summary) {
  const v1::JobSpec& spec = own.job().spec();
  const auto lora = arch::LoraConfig::of_job(spec, model, find_input(own, spec::kAdapterKey));
  check_weights(own, model, lora);
  for (const auto& [dtype, sum] : {std::pair(arch::Dtype::kFp32, summary.mutable_frozen_in_fp32()),
                                   {spec.dtype() == "fp8" ? arch::Dtype::kFp8 : arch::Dtype::kBf16,
                                    summary.mutable_frozen_in_half()}}) {
    const arch::KernelPlan plan{.dtype = dtype,
                                .kernels = arch::kernels_for(dtype) - arch::variants()};
    const arch::Resident held = arch::count_resident(model, spec, lora, plan, 0);
    sum->set_weight_bytes(
        sum->weight_bytes() +
        std::llround(held.frozen_weights + held.trained_weights + held.gradients));
    sum->set_token_bytes(std::max<std::int64_t>(
        sum->token_bytes(), std::llround(arch::GenerationCosts(model, plan).token_in_pass)));
  }
}

}  // namespace

std::optional<Task> teacher_task(const Task& task) {
  return named_task(task, spec::kTeacherKey, task.job().spec().teacher_model_name_or_path());
}

std::optional<Task> reward_model_task(const Task& task) {
  return named_task(task, spec::kRewardModelKey, task.job().spec().reward_model_name_or_path());
}

std::optional<Task> reference_task(const Task& task, const std::optional<arch::LoraConfig>& lora) {
  const v1::JobSpec& spec = task.job().spec();
  if (spec::method_of(spec) != spec::Method::kGrpo || spec.beta() == 0 ||
      arch::keeps_base_intact(spec, lora))
    return std::nullopt;
  if (starts_new_model(task))
    refuse("beta needs the model as the job found it, and its towers start a new one");
  Task frozen = frozen_task(task, spec.model_name_or_path(), task.inputs().at(spec::kModelKey),
                            find_input(task, spec::kAdapterKey));
  v1::JobSpec& same = *frozen.mutable_job()->mutable_spec();
  *same.mutable_vision_tower_aux_list() = spec.vision_tower_aux_list();
  for (const auto& [key, folder] : task.inputs()) {
    if (key.starts_with(spec::kTowersKey)) (*frozen.mutable_inputs())[key] = folder;
  }
  same.set_load_in_4bit(spec.load_in_4bit());
  same.set_load_in_8bit(spec.load_in_8bit());
  same.set_use_bnb_nested_quant(spec.use_bnb_nested_quant());
  *same.mutable_added_tokens() = spec.added_tokens();
  *same.mutable_additional_special_tokens() = spec.additional_special_tokens();
  return frozen;
}

void check_frozen_models(const Task& task, const arch::Architecture& model,
                         const std::optional<arch::LoraConfig>& lora, v1::Summary& summary) {
  for (const auto& [key, own] :
       {std::pair<std::string, std::optional<Task>>(spec::kTeacherKey, teacher_task(task)),
        {spec::kRewardModelKey, reward_model_task(task)},
        {"the reference", reference_task(task, lora)}}) {
    if (!own) continue;
    try {
      const arch::Architecture frozen = read_job_model(*own);
      if (model.vision && key != "the reference")
        refuse("it cannot go with a model that sees images");
      if (key == spec::kTeacherKey) check_teacher(task, model, *own, frozen);
      if (key == spec::kRewardModelKey) check_reward_model(*own, frozen);
      add_memory(*own, frozen, summary);
    } catch (const Error& error) {
      fail(error.code(), "{}: {}", key, error.what());
    }
  }
}

}  // namespace hone::data
