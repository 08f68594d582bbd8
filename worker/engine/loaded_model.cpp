#include "worker/engine/loaded_model.h"

#include <ranges>

#include "arch/plan/planner.h"
#include "common/base/proto_json.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/model_folder.h"
#include "common/spec/resolve.h"
#include "data/prepare/report.h"
#include "worker/engine/device_memory.h"
#include "worker/ops/dispatch.h"

namespace hone::train {
namespace {

// Format 2 names no kernels. On a CPU they follow from the job's keys; on a GPU its rounding cannot
// be had again.
std::optional<std::vector<std::string>> saved_kernels(const ResumeState& state,
                                                      const arch::KernelPlan& ours,
                                                      const v1::JobSpec& spec) {
  const auto& names = state.arithmetic().kernels();
  if (state.format_version() > 2) return std::vector(names.begin(), names.end());
  if (!ours.is_cpu) return std::nullopt;
  arch::KernelSet used = {arch::Kernel::kLinear};
  used.set(arch::Kernel::kWideLora, spec::tries(spec, "wide_lora"));
  return (used & ours.kernels).names();
}

// The job's plan of kernels. One that resumes takes over its checkpoint's, so that it ends with the
// same bytes. The log says so if it cannot, and names what has failed the device's self-test.
arch::KernelPlan plan_kernels(const Task& task, const adapters::ModelPlan& model,
                              const Device& device, Reporter& reporter) {
  const v1::JobSpec& spec = task.job().spec();
  const arch::JobTraits job{spec, model.model->architecture(), model.lora};
  arch::KernelPlan plan = arch::choose_kernels(job, device.abilities);
  if (const auto& failed = task.device().failed_kernels();
      !failed.empty() && spec.kernels() != "plain") {
    reporter.warn(
        "{} failed the self-test on {}, so this job does without, and may be slower; "
        "`hone doctor --device {}` on its worker says more",
        fmt::join(failed, ", "), device.name, task.device().id());
  }

  const auto folder = find_input(task, spec::kResumeKey);
  const ResumeState state = folder ? read_resume_state(*folder) : ResumeState();
  // Another device or dtype rounds otherwise in any case, and LayoutChooser says so.
  if (state.arithmetic().device() != device.name || state.arithmetic().dtype() != plan.dtype_name())
    return plan;
  // Stage 3 takes it out of a plan, whatever `experiments` asks for.
  if (state.arithmetic().zero_stage() == 3) plan.kernels.set(arch::Kernel::kWideLora, false);
  const auto saved = saved_kernels(state, plan, spec);
  const auto why_not = saved ? arch::take_over_kernels(plan, *saved, job, device.abilities)
                             : "it is from a Hone with other GPU kernels";
  if (why_not) reporter.warn("rounding will differ from before the checkpoint: {}", *why_not);
  return plan;
}

}  // namespace

LoadedModel::LoadedModel(const Task& task, const Device& device, const parallel::Ranks& ranks,
                         KeptWeights& kept, Reporter& reporter)
    : task_(task),
      device_(device),
      model_plan_(task),
      memory_(arch::choose_stage({task.job().spec(), network().architecture(), lora()},
                                 plan_kernels(task, model_plan_, device, reporter),
                                 task.job().summary(), device.memory_bytes)),
      base_dtype_(model_plan_.base->dtype()),

      sharding_(ranks, network().parameters()) {
  const auto hash_base = [&] {
    const std::string identity = model_plan_.base->stored().identity();
    if (kept.hashed != identity) kept.whole_hash = model_plan_.base->whole_hash();
    kept.hashed = identity;
    return kept.whole_hash;
  };
  model_plan_.check_base(task, hash_base, reporter);
  if (spec::trains(task.job().spec())) base_hash_ = hash_base();
  load(apply_plan(reporter), kept, reporter);
  for (const models::Linear& linear : model_plan_.model->linears()) {
    if (linear.module->in_score_head && base().stored().is_new(*linear.module) &&
        !model_plan_.adapter)
      reporter.info("{} is new, and starts from random weights", linear.module->path());
  }
  engine_.emplace(network(), sharding_, images_.emplace(task, network()));
  if (model_plan_.adapter_folder) {
    load_trained(*model_plan_.adapter_folder);
  } else {
    if (lora()) adapters::initialise_lora(network(), *lora(), base(), task.job().spec().seed());
    refresh();
  }
}

ops::KernelPlan LoadedModel::apply_plan(Reporter& reporter) {
  ops::KernelPlan plan = memory_.plan();
  if (plan.has(ops::Kernel::kWideLora)) {
    plan.margin = adapters::widen_for_lora(*model_plan_.model);
    plan.kernels.set(ops::Kernel::kWideLora, plan.margin > 0);
  }
  for (const std::string& warning : arch::unmet_experiments(plan, task_.job().spec()))
    reporter.warn("{}", warning);

  if (plan.dtype != arch::Dtype::kFp8) return plan;
  if (plan.is_cpu)
    reporter.warn("a CPU has no FP8: it rounds as a card would, but more slowly than bf16");
  std::size_t unsuited = 0;
  for (models::Linear& linear : model_plan_.model->linears()) {
    if (!linear.weight->is_block_matrix()) continue;
    linear.projection.in_fp8 = ops::suits_fp8(linear.weight->rows(), linear.weight->columns);
    if (!linear.projection.in_fp8) ++unsuited;
  }
  if (unsuited > 0)
    reporter.warn("{} products stay in bf16, as FP8 needs widths that 16 divides", unsuited);
  if (network().architecture().count_of<arch::Experts>() > 0)
    reporter.warn(
        "the experts and their routers stay in bf16, as their grouped products have no FP8");
  return plan;
}

void LoadedModel::load(const ops::KernelPlan& plan, KeptWeights& kept, Reporter& reporter) {
  const at::ScalarType dtype = ops::dtype_of(plan);
  models::Parameters& parameters = model_plan_.model->parameters();
  const models::ShardConfig shard_config{sharding_.ranks().rank(), sharding_.ranks().size(),
                                         memory_.zero_stage(),
                                         task_.job().spec().offload_optimizer()};
  const std::string key = fmt::format("{} {} {} {} {}\n{}", model_plan_.base->stored().identity(),
                                      device_.id.str(), c10::toString(dtype), shard_config.ranks,
                                      shard_config.stage, parameters.frozen_layout());
  const bool reuses = kept.key == key && parameters.count(false) > 0;
  if (reuses) {
    reporter.info("the frozen weights are still on the device");
  } else {
    kept.key.clear();
    kept.buffers.clear();
    release_free_memory(device_.id);
  }
  forget_peak_memory(device_.id);
  parameters.allocate(device_.id, plan, shard_config, kept.buffers);
  model_plan_.base->load_into(parameters, dtype, /*only_trained=*/reuses);
  kept.key = key;
  kept.buffers = parameters.frozen_buffers();
}

std::string LoadedModel::saved_name(const std::string& path) const {
  return lora() ? adapters::kPeftPrefix + path : network().architecture().files.name_in_files(path);
}

models::TensorShards LoadedModel::trained_shards() const {
  models::TensorShards shards;
  for (const models::View& view : network().parameters().trained_views()) {
    models::TensorShard master = network().parameters().master_of(view);
    master.name = saved_name(view.name);
    const std::vector<TensorHeader> pieces =
        view.parameter->is_added() ? std::vector<TensorHeader>()
                                   : base().stored().pieces_of(*view.parameter->module);
    // Experts are saved as the base has them. PEFT saves a whole module as it is in memory.
    if (pieces.empty() || lora()) {
      shards.push_back(master);
      continue;
    }
    for (std::int64_t first = 0; const TensorHeader& piece : pieces) {
      shards.push_back(master.within(saved_name(piece.name), piece.shape, first));
      first += shards.back().whole_count();
    }
  }
  return shards;
}

std::vector<parallel::UndividedTensor> LoadedModel::carried(
    std::optional<at::ScalarType> dtype) const {
  const models::BaseWeights& base = *model_plan_.base;
  std::vector<parallel::UndividedTensor> tensors;
  for (const models::Parameter& parameter : network().parameters().all()) {
    for (std::size_t part = 0; part < parameter.parts.size() && model_plan_.carries(parameter);
         ++part) {
      const bool has_rows = lora() && lora()->tokens_of(*parameter.module);
      tensors.push_back(
          {saved_name(has_rows ? parameter.module->path() + arch::kBesideTokenRowsSuffix
                               : parameter.parts[part].name),
           parameter.stored_shape(part), dtype.value_or(base.dtype_of(parameter, part)),
           [&, part] { return base.read(parameter, part, at::kFloat); }, parameter.is_constant()});
    }
  }
  for (const StoredTensor* stored : model_plan_.carried_in_adapter()) {
    tensors.push_back({stored->name, stored->shape, models::stored_type(stored->dtype),
                       [stored] { return models::weight_of(*stored, stored->shape); }, true});
  }
  if (lora()) return tensors;
  for (const std::string& path : base.stored().carried() | std::views::keys) {
    const TensorHeader header = base.header_of_carried(path);
    tensors.push_back({header.name, header.shape, models::stored_type(header.dtype),
                       [&] { return base.read_carried(path); }, true});
  }
  return tensors;
}

// At stage 0 the first rank has it all.
void LoadedModel::write(const parallel::Group& group, const fs::path& folder,
                        const parallel::TensorSet& tensors) const {
  if (memory_.zero_stage() > 0) return parallel::write_together(group, folder, tensors);
  if (group.rank() == 0) parallel::write_together({}, folder, tensors);
}

void LoadedModel::save(const parallel::Group& group, const fs::path& folder, Purpose purpose,
                       const models::TensorShards& weights) const {
  const v1::Job& job = task_.job();
  const bool exact = lora() || purpose == Purpose::kCheckpoint || network().dtype() == at::kFloat;
  const at::ScalarType dtype = exact ? at::kFloat : base_dtype_;
  const bool keeps_stored_types = !lora() && purpose == Purpose::kCheckpoint;
  // PEFT does not read an adapter in shards.
  write(group, folder,
        {stem(), weights, carried(keeps_stored_types ? std::nullopt : std::optional(dtype)), dtype,
         lora() ? std::nullopt : std::optional(job.spec().max_shard_size())});
  if (group.rank() > 0) return;
  if (lora()) {
    write_json(folder / "adapter_config.json",
               lora()->to_peft(job.spec().model_name_or_path(), job.summary().model_commit(),
                               network().architecture()));
    internal::TrainingBase base;
    base.set_weights_sha256(base_hash_);
    base.set_config_sha256(config_fingerprint(model_plan_.folder));
    base.set_load_in_4bit(job.spec().load_in_4bit());
    base.set_load_in_8bit(job.spec().load_in_8bit());
    base.set_use_bnb_nested_quant(job.spec().load_in_4bit() && job.spec().use_bnb_nested_quant());
    write_message(folder / kTrainingBaseFile, base);
    if (const arch::Architecture& model = network().architecture(); model.gives_scores)
      write_json(folder / kHeadConfigFile, model.score_head->settings());
  } else {
    write_json(folder / "config.json",
               model_plan_.config_for(dtype, network().architecture().head.is_tied));
  }
  // A model that gives scores may have no such file at all.
  if (const fs::path text = data::text_files_path(task_.prepared_dir()); fs::exists(text))
    fs::copy(text, folder, fs::copy_options::recursive);
}

void LoadedModel::save_trained(const fs::path& folder) const {
  write(sharding_.ranks().host, folder,
        {.stem = stem(), .shards = trained_shards(), .max_shard_bytes = INT64_MAX});
}

void LoadedModel::load_trained(const fs::path& folder) const {
  const OffDevice on_the_host;
  const TensorFiles files(folder, stem());
  // With an adapter on the head, PEFT also saves the head's own weight.
  const std::string head = fmt::format("{}{}.base_layer.weight", adapters::kPeftPrefix,
                                       network().architecture().head.path);
  if (files.tensors().contains(head)) {
    const at::Tensor ours =
        model_plan_.base->read(*network().head().weight, 0, at::kFloat).to(network().dtype());
    if (!models::weight_of(files.tensors().at(head), ours.sizes())
             .to(network().dtype())
             .equal(ours))
      refuse("{}: {} is not the model's", files.source(), head);
  }
  std::set allowed = model_plan_.extra_in_adapter();
  for (const parallel::UndividedTensor& tensor : carried({})) allowed.insert(tensor.name);
  models::load_tensors(files, trained_shards(), allowed);
  refresh();
}

void LoadedModel::refresh() const {
  network().parameters().refresh_working_copies();
  sharding_.spread_weights();
}

}  // namespace hone::train
