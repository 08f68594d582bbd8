#include "worker/adapters/model_plan.h"

#include "arch/trained.h"
#include "common/formats/model_folder.h"
#include "common/spec/resolve.h"
#include "data/prepare/job_model.h"
#include "data/prepare/stored_model.h"
#include "worker/ops/dispatch.h"

namespace hone::adapters {
namespace {

using Format = ops::PackedRows::Format;

void choose_packed(models::Model& model, const models::BaseWeights& base, const v1::JobSpec& spec,
                   const std::optional<LoraConfig>& lora) {
  const arch::Architecture& config = model.architecture();
  const Format wanted = spec.load_in_8bit()           ? Format::kInt8
                        : spec.use_bnb_nested_quant() ? Format::kNested
                                                      : Format::kNf4;
  for (const models::Linear& linear : model.linears()) {
    models::Parameter& weight = *linear.weight;
    const bool is_stack = linear.module->kind == arch::Module::Kind::kExperts;
    // A tower, a projector or experts that are trained are expanded as they load.
    if (weight.trained && (!arch::is_text(weight.role) || is_stack)) continue;
    ops::PackedMatrix packed;
    for (const arch::Module::Part& part : linear.module->parts) {
      const auto& [module, rows] = part;
      Format format = base.format_of(linear.module->weight_name(part));
      if (format == Format::kDense && (is_stack || !config.stored_in_4_bits) &&
          arch::storage_of(config, *linear.module, part, spec, lora) != arch::Storage::kDense)
        format = wanted;
      if (format != Format::kDense && weight.trained)
        refuse("modules_to_save: {} is stored in 4 bits", module);
      if (format != Format::kDense && format != Format::kInt8 &&
          rows * weight.columns % kernels::kNf4Block != 0)
        refuse("{} cannot be in 4 bits, as {} does not divide its size", module,
               kernels::kNf4Block);
      packed.push_back({format, rows, weight.columns});
    }
    if (std::ranges::count(packed, Format::kDense, &ops::PackedRows::format) < std::ssize(packed))
      weight.packed = packed;
  }
}

}  // namespace

ModelPlan::ModelPlan(const Task& task)
    : folder(model_description(task)), adapter_folder(find_input(task, spec::kAdapterKey)) {
  const v1::JobSpec& spec = task.job().spec();
  arch::Architecture architecture = data::read_job_model(task);
  lora = LoraConfig::of_job(spec, architecture, adapter_folder);
  base = std::make_unique<models::BaseWeights>(data::open_weights(task, architecture, lora),
                                               spec.seed());

  if (architecture.head.is_tied &&
      (base->stored().has_own_head() || (lora && lora->unties_embeddings(architecture)))) {
    architecture.head.is_tied = false;
    lora = LoraConfig::of_job(spec, architecture, adapter_folder);
  }
  architecture.decoder().text_input().noise_alpha = spec.neftune_noise_alpha();

  model = std::make_unique<models::Model>(std::move(architecture));
  for (models::Parameter& parameter : model->parameters().all())
    parameter.trained = arch::is_trained(*parameter.module, spec, lora);
  if (lora) attach_lora(*model, *lora);
  hasten_ups(*model, spec.loraplus_lr_ratio());
  choose_packed(*model, *base, spec, lora);
  if (adapter_folder) adapter.emplace(*adapter_folder, kAdapterStem);
}

// PEFT wants every tensor of a module that it saves.
bool ModelPlan::carries(const models::Parameter& parameter) const {
  if (parameter.trained) return false;
  const std::string& name = parameter.parts.front().name;
  if (model->architecture().files.is_elsewhere(name)) return false;
  return !lora ||
         ((parameter.is_unused() || (parameter.is_constant() && !arch::is_text(parameter.role))) &&
          lora->saves(*parameter.module)) ||
         base->stored().replaced().contains(name);
}

std::set<std::string> ModelPlan::extra_in_adapter() const {
  // With an adapter on the head, PEFT also saves the head's own weight.
  std::set names = {
      fmt::format("{}{}.base_layer.weight", kPeftPrefix, model->architecture().head.path)};
  for (const std::string& name : base->stored().replaced()) {
    const std::string module = kPeftPrefix + name.substr(0, name.rfind('.'));
    for (const char* copy :
         {"", ".modules_to_save", ".original_module", ".token_adapter.base_layer"})
      names.insert(module + copy + ".weight");
  }
  for (const StoredTensor* tensor : carried_in_adapter()) names.insert(tensor->name);
  return names;
}

std::vector<const StoredTensor*> ModelPlan::carried_in_adapter() const {
  std::vector<const StoredTensor*> tensors;
  if (!adapter) return tensors;
  for (const auto& [name, tensor] : adapter->tensors()) {
    if (!name.starts_with(kPeftPrefix) ||
        !model->architecture().files.carries(name.substr(std::strlen(kPeftPrefix))))
      continue;
    tensor.check_is_floating_point();
    tensors.push_back(&tensor);
  }
  return tensors;
}

void ModelPlan::check_base(const Task& task, const std::function<std::string()>& whole_hash,
                           Reporter& reporter) const {
  const auto trained_on = adapter_folder ? read_training_base(*adapter_folder) : std::nullopt;
  if (!trained_on) return;
  const bool has_same_config = trained_on->config_sha256().empty() ||
                               trained_on->config_sha256() == config_fingerprint(folder);
  if (has_same_config && trained_on->weights_sha256() == whole_hash()) return;
  const v1::JobSpec& spec = task.job().spec();
  const std::string fault = fmt::format(
      "the {} of {} are not those that the adapter was trained on",
      has_same_config ? "weights" : "settings in the config.json", spec.model_name_or_path());
  if (spec::trains(spec)) return reporter.warn("{}", fault);
  refuse("{}; to apply it to them all the same, delete its {}", fault, kTrainingBaseFile);
}

Json ModelPlan::config_for(at::ScalarType dtype, bool tied) const {
  const arch::FileRules& files = model->architecture().files;
  Json config = read_json(folder / "config.json");
  config["dtype"] = c10::getDtypeNames(dtype).first;
  if (config.contains("torch_dtype")) config["torch_dtype"] = config["dtype"];
  config.erase("quantization_config");
  // The code that it names is not taken over.
  config.erase("auto_map");
  config.erase("transformers_weights");
  config.update(files.config_additions);
  if (model->architecture().gives_scores) {
    config.erase("num_labels");
    config.update(model->architecture().score_head->settings());
    if (config.contains("text_config") && config.contains("pad_token_id"))
      config["text_config"]["pad_token_id"] = config["pad_token_id"];
  }
  if (files.saves_tying) config["tie_word_embeddings"] = tied;
  for (const std::string& nested : files.nested_configs) {
    if (config[nested].is_null()) config.erase(nested);
    for (const char* key : {"dtype", "torch_dtype", "quantization_config"}) {
      if (config.contains(nested) && config[nested].is_object()) config[nested].erase(key);
    }
  }
  const bool is_nested = !files.nested_configs.empty();
  if (is_nested && !model->architecture().gives_scores &&
      config.contains(files.nested_configs.front()))
    config[files.nested_configs.front()]["tie_word_embeddings"] = tied;
  if (!base->stored().replaced().empty() || model->architecture().new_tokens.end_of_fresh > 0)
    (is_nested ? config[files.nested_configs.front()] : config)["vocab_size"] =
        model->architecture().vocab_size();
  return config;
}

}  // namespace hone::adapters
