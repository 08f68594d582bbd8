#include "data/prepare/forecast.h"

#include "arch/families/families.h"
#include "common/spec/resolve.h"
#include "data/examples/sampler.h"
#include "data/images/pack.h"
#include "data/prepare/report.h"

namespace hone::data {
namespace {

// Later ones are hardly larger, and `hone check` is to stay quick and small.
constexpr std::int64_t kMostExamples = 100'000;

}  // namespace

Forecast forecast(const Task& task, const fs::path& prepared, const v1::Device& device) {
  v1::Job job = task.job();
  const v1::JobSpec& spec = job.spec();
  const arch::Architecture config = arch::read_architecture(model_description(task));
  const auto lora = arch::LoraConfig::of_job(spec, config, find_input(task, spec::kAdapterKey));
  const arch::JobTraits traits{spec, config, lora};
  const arch::MemoryModel model =
      arch::choose_stage(traits, arch::choose_kernels(traits, arch::Abilities::of(device)),
                         job.summary(), device.memory_bytes());
  const arch::Planner planner(model, spec, job.summary());
  Forecast result{
      planner.plan(device.memory_bytes()), {}, planner.least_device_bytes(), model.zero_stage()};
  const ImagePack images(images_path(prepared));

  const auto follow = [&](Examples examples) {
    const RankShare share = split_by_rank(unpack(examples), spec.num_processes()).front();
    for (const Examples part : split_into_passes(share, result.layout.tokens_per_pass)) {
      arch::PassSize pass{.tiles = static_cast<double>(images.count_tiles(part, config.vision))};
      for (const Example& example : part)
        pass.add(example.source_size(), example.decoder_size(), count_learnt(example.labels));
      const arch::MemoryUse use = model.use(result.layout, pass);
      if (use.total() > result.peak.total()) result.peak = use;
    }
  };
  const TokenFile file(tokens_path(prepared, spec::data_parts(spec).front().key), kMostExamples);
  if (!spec::trains(spec)) {
    follow(file.examples());
    return result;
  }
  v1::Summary& plan = *job.mutable_summary();
  plan.set_train_examples(std::min(plan.train_examples(), kMostExamples));
  plan.set_steps_per_epoch((plan.train_examples() + plan.examples_per_step() - 1) /
                           plan.examples_per_step());
  Sampler sampler(file.examples(), job);
  for (std::int64_t step = 1;
       step <= std::min(plan.total_steps(), kMostExamples / plan.examples_per_step() + 1); ++step)
    follow(sampler.examples_of(step));
  return result;
}

std::vector<std::string> notes_on(const Task& task) {
  const v1::JobSpec& spec = task.job().spec();
  const arch::Architecture model = arch::read_architecture(model_description(task));
  const auto lora = arch::LoraConfig::of_job(spec, model, find_input(task, spec::kAdapterKey));
  std::vector<std::string> notes;
  if (lora && spec::trains(spec) && model.count_of<arch::Experts>() > 0)
    notes.push_back(lora->describe_experts(model));
  return notes;
}

}  // namespace hone::data
