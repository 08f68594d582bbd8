#include "data/prepare/forecast.h"

#include "common/spec/resolve.h"
#include "data/examples/sampler.h"
#include "data/examples/step_split.h"
#include "data/images/pack.h"
#include "data/prepare/job_model.h"
#include "data/prepare/report.h"

namespace hone::data {
namespace {

// Later ones are hardly larger, and `hone check` is to stay quick and small.
constexpr std::int64_t kMostExamples = 100'000;

// Calls `visit` with the passes of the job's first steps, until they have had so many examples.
void follow_passes(v1::Job job, const fs::path& prepared, const arch::Layout& layout,
                   std::int64_t examples,
                   const std::function<void(Examples, const arch::Sharing&)>& visit) {
  const v1::JobSpec& spec = job.spec();
  const auto follow = [&](Examples step) {
    const StepSplit split(unpack(step), spec.num_processes(), layout);
    for (const Examples pass : split.passes()) visit(pass, split.layout().sharing);
  };
  const TokenFile file(tokens_path(prepared, spec::data_parts(spec).front().key), kMostExamples);
  if (!spec::trains(spec)) return follow(file.examples());
  v1::Summary& plan = *job.mutable_summary();
  plan.set_train_examples(std::min(plan.train_examples(), kMostExamples));
  plan.set_steps_per_epoch((plan.train_examples() + plan.examples_per_step() - 1) /
                           plan.examples_per_step());
  Sampler sampler(file.examples(), job);
  for (std::int64_t step = 1;
       step <= std::min(plan.total_steps(), examples / plan.examples_per_step() + 1); ++step)
    follow(sampler.examples_of(step));
}

// Of the tokens, if a rank's part of a step is one pass.
double share_saved(const v1::Job& job, const fs::path& prepared, const arch::Sharing& sharing) {
  constexpr std::int64_t kSample = 5000;
  double tokens = 0;
  double shared = 0;
  follow_passes(job, prepared, {.tokens_per_pass = INT32_MAX, .sharing = sharing}, kSample,
                [&](Examples pass, const arch::Sharing& used) {
                  for (const Example& example : pass) tokens += static_cast<double>(example.size());
                  shared += static_cast<double>(count_shared(pass, used));
                });
  return shared / tokens;
}

}  // namespace

Forecast forecast(const Task& task, const fs::path& prepared, const v1::Device& device) {
  const v1::Job& job = task.job();
  const v1::JobSpec& spec = job.spec();
  const arch::Architecture config = read_job_model(task);
  const auto lora = arch::LoraConfig::of_job(spec, config, find_input(task, spec::kAdapterKey));
  const arch::JobTraits traits{spec, config, lora};
  const arch::MemoryModel model =
      arch::choose_stage(traits, arch::choose_kernels(traits, arch::Abilities::of(device)),
                         job.summary(), device.memory_bytes());
  const arch::Planner planner(model, spec, job.summary());
  Forecast result{
      planner.plan(device.memory_bytes()), {}, planner.least_device_bytes(), model.zero_stage()};
  const ImagePack images(images_path(prepared));
  follow_passes(job, prepared, result.layout, kMostExamples,
                [&](Examples part, const arch::Sharing& sharing) {
                  arch::PassSize pass = size_of_pass(part, sharing);
                  for (const Branch& branch : branches_of(part, sharing)) {
                    const Example own{.ids = branch.sequence.ids.subspan(branch.shared)};
                    pass.tiles += static_cast<double>(images.count_tiles({&own, 1}, config.vision));
                  }
                  const arch::MemoryUse use = model.use(result.layout, pass);
                  if (use.total() > result.peak.total()) result.peak = use;
                });
  return result;
}

std::vector<std::string> notes_on(const Task& task) {
  const v1::JobSpec& spec = task.job().spec();
  const arch::Architecture model = read_job_model(task);
  const auto lora = arch::LoraConfig::of_job(spec, model, find_input(task, spec::kAdapterKey));
  std::vector<std::string> notes;
  if (lora && spec::trains(spec) && model.count_of<arch::Experts>() > 0)
    notes.push_back(lora->describe_experts(model));
  if (!spec.share_prefixes()) return notes;
  const auto obstacle = arch::obstacle_to_sharing(spec, model, lora);
  const bool could_share = !model.seq2seq && model.is_causal();
  const double saved =
      could_share ? share_saved(task.job(), task.output_dir(), arch::Sharing::of(model)) : 0;
  if (obstacle && (saved > 0 || spec.has_share_prefixes())) {
    notes.push_back(fmt::format(
        "prefixes are not shared, as {}{}", *obstacle,
        saved > 0
            ? fmt::format("; with disable_dropout they would save about {:.0f}% of the tokens",
                          100 * saved)
            : ""));
  } else if (saved > 0) {
    notes.push_back(fmt::format("shared prefixes save about {:.0f}% of the tokens", 100 * saved));
  }
  return notes;
}

}  // namespace hone::data
