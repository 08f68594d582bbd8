#include "worker/train/job_model.h"

#include "common/spec/resolve.h"
#include "data/report.h"
#include "worker/adapters/lora.h"
#include "worker/ops/dispatch.h"

namespace hone::train {

JobModel::JobModel(const Task& task, const Compute& compute, KeptWeights& kept, Reporter& reporter)
    : task_(task), compute_(compute) {
  const v1::JobSpec& spec = task.job().spec();
  const fs::path folder = task.inputs().at(spec::kModelKey);
  const auto adapter = find_input(task, spec::kAdapterKey);
  const models::BaseWeights base(folder);
  shapes::ModelConfig config = shapes::read_model_config(folder);

  if (adapter) {
    lora_ = adapters::LoraConfig::from_peft(read_json(*adapter / "adapter_config.json"));
  } else if (spec::uses_lora(spec)) {
    lora_ = adapters::LoraConfig::from_spec(spec, config);
  }
  const bool stored_tied = config.tied_embeddings;
  config.tied_embeddings =
      stored_tied && !base.has_own_head() && !(lora_ && adapters::unties_embeddings(*lora_));
  decoder_ = std::make_unique<models::Decoder>(config);

  models::Parameters& parameters = decoder_->parameters();
  if (lora_) {
    lora_ = adapters::attach_lora(*decoder_, *lora_);
  } else {
    for (models::Parameter& parameter : parameters.all()) parameter.trained = spec::trains(spec);
  }
  choose_paths(reporter);
  load(base, stored_tied, kept, reporter);
  base_dtype_ = base.dtype();
  base_fingerprint_ = base.fingerprint();
  if (adapter) {
    load_trained(*adapter);
  } else {
    adapters::initialise_lora(*decoder_, spec.seed());
    parameters.refresh_working_copies();
  }
}

void JobModel::choose_paths(Reporter& reporter) {
  const v1::JobSpec& spec = task_.job().spec();
  ops::Experiments experiments{.dense_attention = spec::tries(spec, "cudnn_attention")};
  if (experiments.dense_attention && spec.full_determinism()) {
    reporter.warn("cudnn_attention has no effect on a GPU under full_determinism");
  }
  if (spec::tries(spec, "wide_lora")) {
    if (!compute_.fp8) experiments.room = adapters::widen_for_lora(*decoder_);
    if (experiments.room == 0)
      reporter.warn("wide_lora has no effect: it needs LoRA without dropout or fp8");
  }
  ops::set_experiments(experiments);
  if (!compute_.fp8) return;

  if (compute_.device.is_cpu())
    reporter.warn("a CPU has no FP8: it rounds as a card would, but more slowly than bf16");
  std::size_t unsuited = 0;
  for (models::Linear& linear : decoder_->linears()) {
    if (linear.weight->unit == 0) continue;
    linear.projection.in_fp8 = ops::suits_fp8(linear.weight->rows(), linear.weight->columns);
    if (!linear.projection.in_fp8) ++unsuited;
  }
  if (unsuited > 0)
    reporter.warn("{} products stay in bf16, as FP8 needs widths that 16 divides", unsuited);
}

void JobModel::load(const models::BaseWeights& base, bool stored_tied, KeptWeights& kept,
                    Reporter& reporter) {
  models::Parameters& parameters = decoder_->parameters();
  const std::string key =
      fmt::format("{} {} {} {}\n{}", base.identity(), stored_tied, compute_.device.str(),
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
  base.load_into(*decoder_, stored_tied, /*only_trained=*/reuses);
  kept = {key, {}};
  for (const models::Unit& unit : parameters.units()) kept.buffers.push_back(unit.frozen);
}

shapes::Layout JobModel::plan_layout() const {
  const v1::JobSpec& spec = task_.job().spec();
  const models::Parameters& parameters = decoder_->parameters();
  const auto element_size = static_cast<std::int64_t>(at::elementSize(compute_.dtype));
  std::int64_t resident =
      shapes::resident_bytes(parameters.count(false), parameters.count(true), element_size);
  for (const models::Linear& linear : decoder_->linears()) {
    // Two forms of a byte each.
    if (linear.projection.in_fp8) resident += 2 * linear.weight->rows() * linear.weight->columns;
  }
  shapes::LayoutRequest request{.free_bytes = compute_.memory_bytes - resident,
                                .element_size = element_size,
                                .longest_example = task_.job().summary().longest_example(),
                                .has_kernels = ops::has_kernels(compute_.device)};
  if (spec.gradient_checkpointing() != "auto") {
    request.recompute = spec.gradient_checkpointing() == "true";
  }
  shapes::Layout layout = shapes::plan_layout(decoder_->config(), request);
  if (spec.has_max_tokens_per_pass()) layout.tokens_per_pass = spec.max_tokens_per_pass();
  return layout;
}

models::NamedTensors JobModel::trained_tensors() const {
  const std::string prefix = lora_ ? adapters::kPeftPrefix : "";
  models::NamedTensors tensors;
  for (const models::View& view : decoder_->parameters().trained_views()) {
    tensors.push_back({prefix + view.name, decoder_->parameters().values(view)});
  }
  return tensors;
}

void JobModel::save(const fs::path& folder, Purpose purpose,
                    const models::NamedTensors& weights) const {
  const bool exact = lora_ || purpose == Purpose::kCheckpoint || compute_.dtype == at::kFloat;
  const at::ScalarType dtype = exact ? at::kFloat : base_dtype_;
  // PEFT does not read an adapter in shards.
  const std::int64_t shard_bytes = lora_ ? INT64_MAX : task_.job().spec().max_shard_size();
  models::save_tensors(folder, stem(), weights, dtype, shard_bytes);
  write_config(folder, dtype);
  fs::copy(data::text_files_path(task_.prepared_dir()), folder);
}

void JobModel::write_config(const fs::path& folder, at::ScalarType dtype) const {
  if (lora_) {
    const v1::Job& job = task_.job();
    const bool transposed = decoder_->config().assembly == shapes::Assembly::kGpt2;
    write_json(
        folder / "adapter_config.json",
        lora_->to_peft(job.spec().model_name_or_path(), job.summary().model_commit(), transposed));
    return;
  }
  Json config = read_json(fs::path(task_.inputs().at(spec::kModelKey)) / "config.json");
  config["dtype"] = c10::getDtypeNames(dtype).first;
  if (config.contains("torch_dtype")) config["torch_dtype"] = config["dtype"];
  config["tie_word_embeddings"] = decoder_->config().tied_embeddings;
  write_json(folder / "config.json", config);
}

void JobModel::save_trained(const fs::path& folder) const {
  models::save_tensors(folder, stem(), trained_tensors(), at::kFloat, INT64_MAX);
}

void JobModel::load_trained(const fs::path& folder) const {
  // With an adapter on the head, PEFT also saves the head's own weight.
  const models::NamedTensor head{
      fmt::format("{}{}.base_layer.weight", adapters::kPeftPrefix, models::kHeadModule),
      decoder_->head().weight->weight.value};
  models::load_tensors(TensorFiles(folder, stem()), trained_tensors(), {head});
  decoder_->parameters().refresh_working_copies();
}

}  // namespace hone::train
