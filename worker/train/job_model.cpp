#include "worker/train/job_model.h"

#include "common/model_folder.h"
#include "common/proto_json.h"
#include "common/spec/resolve.h"
#include "data/report.h"
#include "shapes/planner.h"
#include "worker/models/llava_names.h"
#include "worker/ops/dispatch.h"
#include "worker/train/device_memory.h"
#include "worker/train/kernel_planning.h"

namespace hone::train {

JobModel::JobModel(const Task& task, const Compute& compute, const parallel::Ranks& ranks,
                   KeptWeights& kept, Reporter& reporter)
    : task_(task),
      compute_(compute),
      blueprint_(task),
      memory_(shapes::choose_stage({task.job().spec(), network().config(), lora()},
                                   plan_kernels(task, blueprint_, compute, reporter),
                                   task.job().summary(), compute.memory_bytes)),
      base_dtype_(blueprint_.base->dtype()),

      sharding_(ranks, network().parameters()) {
  const auto hash_base = [&] {
    const std::string identity = blueprint_.base->identity();
    if (kept.hashed != identity) kept.whole_hash = blueprint_.base->whole_hash();
    kept.hashed = identity;
    return kept.whole_hash;
  };
  blueprint_.check_base(task, hash_base, reporter);
  if (spec::trains(task.job().spec())) base_hash_ = hash_base();
  load(apply_plan(reporter), kept, reporter);
  engine_.emplace(network(), sharding_, images_.emplace(task, network()));
  if (blueprint_.adapter_folder) {
    load_trained(*blueprint_.adapter_folder);
  } else {
    adapters::initialise_lora(network(), task.job().spec().seed());
    refresh();
  }
}

ops::KernelPlan JobModel::apply_plan(Reporter& reporter) {
  ops::KernelPlan plan = memory_.plan();
  if (plan.has(ops::Kernel::kWideLora)) {
    plan.margin = adapters::widen_for_lora(*blueprint_.model);
    plan.kernels.set(ops::Kernel::kWideLora, plan.margin > 0);
  }
  for (const std::string& warning : shapes::unmet_experiments(plan, task_.job().spec()))
    reporter.warn("{}", warning);

  if (plan.dtype != shapes::Dtype::kFp8) return plan;
  if (plan.is_cpu)
    reporter.warn("a CPU has no FP8: it rounds as a card would, but more slowly than bf16");
  std::size_t unsuited = 0;
  for (models::Linear& linear : blueprint_.model->linears()) {
    if (!linear.weight->in_language_block()) continue;
    linear.projection.in_fp8 = ops::suits_fp8(linear.weight->rows(), linear.weight->columns);
    if (!linear.projection.in_fp8) ++unsuited;
  }
  if (unsuited > 0)
    reporter.warn("{} products stay in bf16, as FP8 needs widths that 16 divides", unsuited);
  return plan;
}

void JobModel::load(const ops::KernelPlan& plan, KeptWeights& kept, Reporter& reporter) {
  const at::ScalarType dtype = ops::dtype_of(plan);
  models::Parameters& parameters = blueprint_.model->parameters();
  const models::Division division{sharding_.ranks().rank(), sharding_.ranks().size(),
                                  memory_.zero_stage(), task_.job().spec().offload_optimizer()};
  const std::string key =
      fmt::format("{} {} {} {} {}\n{}", blueprint_.base->identity(), compute_.device.str(),
                  c10::toString(dtype), division.ranks, division.stage, parameters.frozen_layout());
  const bool reuses = kept.key == key && parameters.count(false) > 0;
  if (reuses) {
    reporter.info("the frozen weights are still on the device");
  } else {
    kept.key.clear();
    kept.buffers.clear();
    release_free_memory(compute_.device);
  }
  forget_peak_memory(compute_.device);
  parameters.allocate(compute_.device, plan, division, kept.buffers);
  blueprint_.base->load_into(network(), dtype, /*only_trained=*/reuses);
  kept.key = key;
  kept.buffers = parameters.frozen_buffers();
}

std::string JobModel::saved_name(const std::string& path) const {
  return lora() ? adapters::kPeftPrefix + path : models::name_in_files(network().config(), path);
}

models::Pieces JobModel::trained_pieces() const {
  models::Pieces pieces;
  for (const models::View& view : network().parameters().trained_views())
    pieces.emplace_back(network().parameters().master_of(view)).name = saved_name(view.name);
  return pieces;
}

std::vector<parallel::UndividedTensor> JobModel::carried(
    std::optional<at::ScalarType> dtype) const {
  const models::BaseWeights& base = *blueprint_.base;
  std::vector<parallel::UndividedTensor> tensors;
  for (const models::Parameter& parameter : network().parameters().all()) {
    for (std::size_t part = 0; part < parameter.parts.size() && blueprint_.carries(parameter);
         ++part) {
      tensors.push_back({saved_name(parameter.parts[part].name), parameter.stored_shape(part),
                         dtype.value_or(base.dtype_of(network(), parameter, part)),
                         [&, part] { return base.read(network(), parameter, part, at::kFloat); }});
    }
  }
  return tensors;
}

// At stage 0 the first rank has it all.
void JobModel::write(const parallel::Group& group, const fs::path& folder,
                     const parallel::TensorSet& tensors) const {
  if (memory_.zero_stage() > 0) return parallel::write_together(group, folder, tensors);
  if (group.rank() == 0) parallel::write_together({}, folder, tensors);
}

void JobModel::save(const parallel::Group& group, const fs::path& folder, Purpose purpose,
                    const models::Pieces& weights) const {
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
                               network().config()));
    internal::TrainingBase base;
    base.set_weights_sha256(base_hash_);
    base.set_load_in_4bit(job.spec().load_in_4bit());
    base.set_use_bnb_nested_quant(job.spec().load_in_4bit() && job.spec().use_bnb_nested_quant());
    write_message(folder / kTrainingBaseFile, base);
  } else {
    write_json(folder / "config.json",
               blueprint_.config_for(dtype, network().config().tied_embeddings));
  }
  fs::copy(data::text_files_path(task_.prepared_dir()), folder, fs::copy_options::recursive);
}

void JobModel::save_trained(const fs::path& folder) const {
  write(sharding_.ranks().host, folder,
        {.stem = stem(), .pieces = trained_pieces(), .max_shard_bytes = INT64_MAX});
}

void JobModel::load_trained(const fs::path& folder) const {
  const OffDevice on_the_host;
  const TensorFiles files(folder, stem());
  // With an adapter on the head, PEFT also saves the head's own weight.
  const std::string head =
      fmt::format("{}{}.base_layer.weight", adapters::kPeftPrefix, shapes::kHeadModule);
  if (files.tensors().contains(head)) {
    const at::Tensor ours =
        blueprint_.base->read(network(), *network().head().weight, 0, at::kFloat)
            .to(network().dtype());
    if (!models::weight_of(files.tensors().at(head), ours.sizes())
             .to(network().dtype())
             .equal(ours))
      refuse("{}: {} is not the model's", files.source(), head);
  }
  std::set allowed = blueprint_.extra_in_adapter();
  for (const parallel::UndividedTensor& tensor : carried({})) allowed.insert(tensor.name);
  models::load_tensors(files, trained_pieces(), allowed);
  refresh();
}

void JobModel::refresh() const {
  network().parameters().refresh_working_copies();
  sharding_.spread_weights();
}

}  // namespace hone::train
