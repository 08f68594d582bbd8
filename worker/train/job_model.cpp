#include "worker/train/job_model.h"

#include "common/spec/resolve.h"
#include "data/report.h"
#include "worker/ops/dispatch.h"
#include "worker/train/device_memory.h"

namespace hone::train {

JobModel::JobModel(const Task& task, const Compute& compute, KeptWeights& kept, Reporter& reporter)
    : task_(task),
      compute_(compute),
      blueprint_(task),
      base_dtype_(blueprint_.base->dtype()),
      base_fingerprint_(blueprint_.base->fingerprint()) {
  choose_paths(reporter);
  load(kept, reporter);
  for (const models::Parameter& parameter : network().parameters().all()) {
    if (!parameter.constant || lora()) continue;
    constants_.push_back({parameter.parts.front().name,
                          blueprint_.base->read(network(), parameter, 0, at::kFloat).clone()});
  }
  blueprint_.base.reset();
  if (blueprint_.adapter_folder) {
    load_trained(*blueprint_.adapter_folder);
  } else {
    adapters::initialise_lora(network(), task.job().spec().seed());
    network().parameters().refresh_working_copies();
  }
}

void JobModel::choose_paths(Reporter& reporter) {
  const v1::JobSpec& spec = task_.job().spec();
  ops::Experiments experiments{.dense_attention = spec::tries(spec, "cudnn_attention")};
  if (experiments.dense_attention && spec.full_determinism()) {
    reporter.warn("cudnn_attention has no effect on a GPU under full_determinism");
  }
  if (spec::tries(spec, "wide_lora")) {
    if (!compute_.fp8) experiments.room = adapters::widen_for_lora(*blueprint_.model);
    if (experiments.room == 0)
      reporter.warn("wide_lora has no effect: it needs LoRA without dropout, fp8 or 4 bits");
  }
  ops::set_experiments(experiments);
  if (!compute_.fp8) return;

  if (compute_.device.is_cpu())
    reporter.warn("a CPU has no FP8: it rounds as a card would, but more slowly than bf16");
  std::size_t unsuited = 0;
  for (models::Linear& linear : blueprint_.model->linears()) {
    if (linear.weight->unit == 0) continue;
    linear.projection.in_fp8 = ops::suits_fp8(linear.weight->rows(), linear.weight->columns);
    if (!linear.projection.in_fp8) ++unsuited;
  }
  if (unsuited > 0)
    reporter.warn("{} products stay in bf16, as FP8 needs widths that 16 divides", unsuited);
}

void JobModel::load(KeptWeights& kept, Reporter& reporter) {
  models::Parameters& parameters = blueprint_.model->parameters();
  const std::string key =
      fmt::format("{} {} {}\n{}", blueprint_.base->identity(), compute_.device.str(),
                  c10::toString(compute_.dtype), parameters.frozen_layout());
  const bool reuses = kept.key == key && parameters.count(false) > 0;
  if (reuses) {
    reporter.info("the frozen weights are still on the device");
  } else {
    kept = {};
    release_free_memory(compute_.device);
  }
  forget_peak_memory(compute_.device);
  parameters.allocate(compute_.device, compute_.dtype, kept.buffers);
  blueprint_.base->load_into(network(), compute_.dtype, /*only_trained=*/reuses);
  kept = {key, parameters.frozen_buffers()};
}

models::NamedTensors JobModel::trained_tensors() const {
  const std::string prefix = lora() ? adapters::kPeftPrefix : "";
  models::NamedTensors tensors;
  for (const models::View& view : network().parameters().trained_views()) {
    tensors.push_back({prefix + view.name, network().parameters().values(view)});
  }
  return tensors;
}

void JobModel::save(const fs::path& folder, Purpose purpose,
                    const models::NamedTensors& weights) const {
  const bool exact = lora() || purpose == Purpose::kCheckpoint || compute_.dtype == at::kFloat;
  const at::ScalarType dtype = exact ? at::kFloat : base_dtype_;
  // PEFT does not read an adapter in shards.
  const std::int64_t shard_bytes = lora() ? INT64_MAX : task_.job().spec().max_shard_size();
  models::NamedTensors tensors = weights;
  tensors.insert(tensors.end(), constants_.begin(), constants_.end());
  models::save_tensors(folder, stem(), tensors, dtype, shard_bytes);
  if (lora()) {
    const v1::Job& job = task_.job();
    write_json(folder / "adapter_config.json",
               lora()->to_peft(job.spec().model_name_or_path(), job.summary().model_commit(),
                               network().config()));
  } else {
    write_json(folder / "config.json",
               blueprint_.config_for(dtype, network().config().tied_embeddings));
  }
  fs::copy(data::text_files_path(task_.prepared_dir()), folder);
}

void JobModel::save_trained(const fs::path& folder) const {
  const OffDevice on_the_host;
  models::save_tensors(folder, stem(), trained_tensors(), at::kFloat, INT64_MAX);
}

void JobModel::load_trained(const fs::path& folder) const {
  // With an adapter on the head, PEFT also saves the head's own weight.
  models::NamedTensors known = constants_;
  known.push_back(
      {fmt::format("{}{}.base_layer.weight", adapters::kPeftPrefix, shapes::kHeadModule),
       network().head().weight->weight.value});
  const OffDevice on_the_host;
  models::load_tensors(TensorFiles(folder, stem()), trained_tensors(), known);
  network().parameters().refresh_working_copies();
}

}  // namespace hone::train
