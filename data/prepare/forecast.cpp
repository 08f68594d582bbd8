#include "data/prepare/forecast.h"

#include "common/spec/resolve.h"
#include "data/examples/sampler.h"
#include "data/examples/step_split.h"
#include "data/prepare/job_images.h"
#include "data/prepare/job_model.h"
#include "data/prepare/report.h"

namespace hone::data {
namespace {

// Later ones are hardly larger, and `hone check` is to stay quick and small.
constexpr std::int64_t kMostExamples = 100'000;

// The prompts of a step, each with its answers at their longest. Those differ from their first
// token on.
std::vector<TokenizedRow> with_longest_answers(Examples prompts, const v1::Job& job) {
  const spec::Rounds rounds = spec::rounds_of(job.spec());
  std::vector<TokenizedRow> rows;
  for (const Example& example : prompts) {
    const auto prompt = example.question_and_answer().first;
    const std::int64_t length = std::min(std::ssize(prompt) + job.spec().max_completion_length(),
                                         job.summary().longest_example());
    for (std::int64_t answer = 0; answer < rounds.answers_per_prompt; ++answer) {
      const auto token = static_cast<std::int32_t>(rows.size());
      TokenizedRow& row = rows.emplace_back(std::vector(prompt.begin(), prompt.end()),
                                            std::vector(prompt.size(), kNoLabel));
      row.ids.resize(length, token);
      row.labels.resize(length, token);
    }
  }
  rows.resize(rows.size() / rounds.slices);
  return rows;
}

// Calls `follow` with the job's first steps, until they have had so many examples.
void follow_steps(v1::Job job, const fs::path& prepared, std::int64_t examples,
                  const std::function<void(Examples)>& follow) {
  const v1::JobSpec& spec = job.spec();
  const TokenFile file(tokens_path(prepared, spec::data_parts(spec).front().key), kMostExamples);
  if (!spec::trains(spec)) return follow(file.examples());
  v1::Summary& plan = *job.mutable_summary();
  plan.set_train_examples(std::min(plan.train_examples(), kMostExamples));
  const spec::Rounds rounds = spec::rounds_of(spec);
  plan.set_steps_per_epoch(
      ((plan.train_examples() - 1) / rounds.prompts(plan.examples_per_step()) + 1) *
      rounds.steps());
  if (spec::samples_answers(spec)) examples /= 20;
  Sampler sampler(file.examples(), job);
  for (std::int64_t step = 1;
       step <= std::min(plan.total_steps(), examples / plan.examples_per_step() + 1); ++step)
    follow(sampler.examples_of(step));
}

// The same with their passes.
void follow_passes(const v1::Job& job, const fs::path& prepared, const arch::Layout& layout,
                   std::int64_t examples,
                   const std::function<void(Examples, const arch::Sharing&)>& visit) {
  const v1::JobSpec& spec = job.spec();
  const auto follow = [&](Examples step) {
    const StepSplit split(unpack(step), spec.num_processes(), layout);
    for (const Examples pass : split.passes()) visit(pass, split.layout().sharing);
  };
  follow_steps(job, prepared, examples, [&](Examples step) {
    if (!spec::reads_prompts(spec)) follow(step);
    if (spec::samples_answers(spec)) follow(examples_in(with_longest_answers(step, job)));
  });
}

// What a rank's generator holds while it reads its share of the prompts, and once all their answers
// are at their longest.
std::array<arch::GenerationLimits, 2> loads_of_generator(Examples step, const v1::JobSpec& spec,
                                                         const arch::Sharing& sharing,
                                                         const arch::GenerationLimits& limits) {
  const std::int64_t each = spec::rounds_of(spec).answers_per_prompt;
  std::vector<Example> prompts;
  std::int64_t tokens = 0;
  for (const Example& example : step) {
    const auto prompt = example.question_and_answer().first;
    prompts.push_back({0, prompt, example.labels.first(prompt.size()), prompts.size()});
    tokens += std::ssize(prompt);
  }
  const std::int64_t read =
      (sharing.is_on ? tokens - count_shared(prompts, sharing) : tokens * each) /
      spec.num_processes();
  const std::int64_t answers =
      std::clamp<std::int64_t>(std::ssize(step) * each / spec.num_processes(), 1, limits.sequences);
  const std::int64_t longest = read + answers * spec.max_completion_length();
  return {{{std::min(read, limits.tokens_per_pass), answers, std::min(read, limits.cached_tokens)},
           {answers, answers, std::min(longest, limits.cached_tokens)}}};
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
  const JobImages images(prepared, config.vision);
  follow_passes(
      job, prepared, result.layout, kMostExamples,
      [&](Examples part, const arch::Sharing& sharing) {
        arch::PassSize pass = size_of_pass(part, sharing);
        for (const Branch& branch : branches_of(part, sharing)) {
          for (const ImageSpan& image : images.spans_in(branch.sequence.ids.subspan(branch.shared)))
            pass.images.add(image.layout);
        }
        const arch::MemoryUse use = model.use(result.layout, pass);
        if (use.total() > result.peak.total()) result.peak = use;
      });
  if (!spec::samples_answers(spec)) return result;
  const arch::GenerationLimits limits =
      planner.plan_generation(result.layout, device.memory_bytes());
  const arch::Sharing sharing =
      limits.shares_prefixes ? arch::Sharing::of(config) : arch::Sharing();
  follow_steps(job, prepared, kMostExamples, [&](Examples step) {
    for (const arch::GenerationLimits& load : loads_of_generator(step, spec, sharing, limits)) {
      if (const arch::MemoryUse use = model.use(load); use.total() > result.peak.total())
        result.peak = use;
    }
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
    notes.push_back(fmt::format("shared prefixes save {} {:.0f}% of the tokens",
                                spec::samples_answers(spec) ? "at least" : "about", 100 * saved));
  }
  return notes;
}

}  // namespace hone::data
