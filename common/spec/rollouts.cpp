#include "common/spec/rollouts.h"

#include <algorithm>

#include "common/base/text.h"
#include "common/spec/keys.h"
#include "common/spec/methods.h"

namespace hone::spec {
namespace {

void resolve_rounds(v1::JobSpec& spec, Problems& problems) {
  // Others report these, and they must not be divided by.
  if (std::min({spec.per_device_train_batch_size(), spec.num_processes(),
                spec.gradient_accumulation_steps(), spec.num_generations()}) < 1 ||
      spec.per_device_train_batch_size() > INT32_MAX)
    return;
  const std::int64_t batch =
      spec.per_device_train_batch_size() * std::min<std::int64_t>(spec.num_processes(), 1 << 16);
  if (spec.has_generation_batch_size()) {
    if (spec.has_steps_per_generation())
      return problems.add("give generation_batch_size or steps_per_generation, not both");
    if (spec.generation_batch_size() % batch != 0)
      return problems.add("generation_batch_size must be a multiple of the {} answers in a batch",
                          batch);
    spec.set_steps_per_generation(spec.generation_batch_size() / batch);
    spec.clear_generation_batch_size();
  }
  const std::int64_t a_step = spec.gradient_accumulation_steps();
  const std::int64_t batches =
      spec.has_steps_per_generation() ? spec.steps_per_generation() : a_step;
  if (batches % a_step != 0)
    problems.add(
        "steps_per_generation must be a multiple of gradient_accumulation_steps, which is {}",
        a_step);
  if (batch % spec.num_generations() * (batches % spec.num_generations()) %
          spec.num_generations() !=
      0)
    problems.add(
        "num_generations is {}, and must divide the {} answers that are written at a time; batch "
        "sizes count answers",
        spec.num_generations(), static_cast<double>(batch) * static_cast<double>(batches));
}

void check_rewards(const v1::JobSpec& spec, Problems& problems, std::vector<std::string>& notices) {
  if (spec.has_reward_command() && !spec.reward_funcs().empty())
    problems.add("give reward_command or reward_funcs, not both");
  if (spec.has_reward_timeout_seconds() && !needs_scorer(spec))
    notices.emplace_back(
        "reward_timeout_seconds has no effect: there is no reward_command, and no reward_funcs");
  problems.collect([&] {
    const std::size_t count = graders_of(spec).size() +
                              (spec.has_reward_model_name_or_path() ? 1 : 0) +
                              scorer_columns(spec).size();
    if (count == 0)
      refuse(
          "method: grpo needs a reward: give graders, reward_model_name_or_path or reward_command, "
          "or in Python reward_funcs");
    const std::size_t weights = numbers_in(spec.reward_weights(), "reward_weights").size();
    if (weights > 0 && weights != count)
      refuse("reward_weights has {}, and the job has {}",
             counted(spec.reward_weights_size(), "value"),
             counted(static_cast<std::int64_t>(count), "reward"));
  });
}

}  // namespace

void resolve_rollouts(v1::JobSpec& spec, Problems& problems, std::vector<std::string>& notices) {
  const bool distills = method_of(spec) == Method::kDistill;
  for (const auto& [key, value] : {std::pair("top_p", spec.top_p()),
                                   {"min_p", spec.min_p()},
                                   {"lmbda", spec.lmbda()},
                                   {"beta", distills ? spec.beta() : 0}}) {
    if (value > 1) problems.add("{} must be at most 1, got {}", key, value);
  }
  if (spec.has_shuffle_dataset() && !spec.shuffle_dataset())
    spec.set_train_sampling_strategy("sequential");
  spec.clear_shuffle_dataset();
  if (distills) {
    if (!spec.has_teacher_model_name_or_path())
      problems.add("method: distill needs a teacher_model_name_or_path");
    if (spec.lmbda() == 0 &&
        (spec.has_max_completion_length() || spec.has_top_k() || spec.has_top_p() ||
         spec.has_min_p() || spec.has_repetition_penalty()))
      notices.emplace_back("the keys of sampling have no effect: lmbda is 0");
    if (spec.lmbda() == 1 && !(spec.assistant_only_loss() && spec.completion_only_loss()))
      notices.emplace_back(
          "assistant_only_loss and completion_only_loss have no effect: lmbda is 1");
    return;
  }
  if (spec.scale_rewards() == "true") spec.set_scale_rewards("group");
  if (spec.scale_rewards() == "false") spec.set_scale_rewards("none");
  if (std::ranges::count(spec.loss_type(), "cispo") > 0) {
    if (spec.has_epsilon() || spec.has_delta())
      notices.emplace_back("epsilon and delta have no effect: the loss_type is cispo");
    if (!spec.has_epsilon_high()) spec.set_epsilon_high(5);
  }
  resolve_rounds(spec, problems);
  check_rewards(spec, problems, notices);
}

Rounds rounds_of(const v1::JobSpec& spec) {
  if (method_of(spec) != Method::kGrpo) return {};
  return {
      spec.num_generations(),
      std::max<std::int64_t>(spec.steps_per_generation() / spec.gradient_accumulation_steps(), 1),
      spec.num_iterations()};
}

Json graders_of(const v1::JobSpec& spec) {
  const Json given = spec.has_graders() ? parse_json(spec.graders(), "graders") : Json::array();
  Json list = given.is_array() ? given : Json::array({given});
  if (!std::ranges::all_of(list, &Json::is_object))
    refuse("graders must be a list of objects, each with a type");
  return list;
}

std::vector<std::string> scorer_columns(const v1::JobSpec& spec) {
  if (spec.has_reward_command()) return {"reward_command"};
  return {spec.reward_funcs().begin(), spec.reward_funcs().end()};
}

}  // namespace hone::spec
