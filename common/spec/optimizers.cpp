#include "common/spec/optimizers.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <cmath>
#include <ranges>

#include "common/base/pattern.h"
#include "common/base/text.h"

namespace hone::spec {
namespace {

using Names = std::vector<std::string>;
using enum OptimizerKind::State;

constexpr std::size_t kLongestTarget = 500;
constexpr int kMostTargets = 1000;

OptimizerKind find_kind(const std::string& name) {
  const std::map<std::string, OptimizerArgument> of_galore = {
      {"rank", 128},
      {"update_proj_gap", 200},
      {"scale", 0.25},
      {"proj_type", Names{"std", "reverse_std", "left", "right", "full"}}};
  const std::vector<OptimizerKind> kinds = {
#define OPTIMIZER(id, ...) {#id, __VA_ARGS__},
#include "common/spec/optimizer_list.inc"
#undef OPTIMIZER
  };
  Names known;
  for (const OptimizerKind& kind : kinds) {
    if (std::ranges::count(kind.names, name) > 0) return kind;
    known.insert(known.end(), kind.names.begin(), kind.names.end());
  }
  refuse("optim: '{}' is not supported; the choices are {}{}", name, fmt::join(known, ", "),
         suggestion(name, known));
}

// Returns what was expected, if the text is not that.
std::string assign(OptimizerArgument& argument, const std::string& text) {
  if (auto* on = std::get_if<bool>(&argument))
    return absl::SimpleAtob(text, on) ? "" : "true or false";
  if (auto* count = std::get_if<int>(&argument))
    return absl::SimpleAtoi(text, count) && *count > 0 ? "" : "a whole number from 1";
  if (auto* number = std::get_if<double>(&argument))
    return absl::SimpleAtod(text, number) && std::isfinite(*number) && *number >= 0
               ? ""
               : "a number from 0";
  Names& choices = std::get<Names>(argument);
  if (std::ranges::count(choices, text) == 0)
    return fmt::format("one of {}", fmt::join(choices, ", "));
  choices = {text};
  return "";
}

void check(v1::JobSpec& spec, std::vector<std::string>& notices) {
  const OptimizerChoice choice(spec);
  const OptimizerKind& kind = choice.kind();
  if (spec.optim().starts_with("paged_"))
    notices.push_back(fmt::format("{} runs as {}: its state stays on the device", spec.optim(),
                                  kind.names.front()));
  const bool is_adam = kind.state == kTwoFloats || kind.state == kTwoBytes;
  if (!is_adam && (spec.has_adam_beta1() || spec.has_adam_beta2() || spec.has_adam_epsilon()))
    notices.push_back(fmt::format("the adam_* keys have no effect on {}", spec.optim()));
  if (choice.projects() && spec.optim_target_modules().empty())
    refuse("{} needs optim_target_modules, such as `attn, mlp`", spec.optim());
  if (!choice.projects() && !spec.optim_target_modules().empty())
    notices.emplace_back("optim_target_modules has no effect: it is for GaLore");
  if (spec.optim_target_modules_size() > kMostTargets)
    refuse("optim_target_modules may have {} names", kMostTargets);
  for (const std::string& target : spec.optim_target_modules()) names_module(target, "");
  // Its averaging takes the place of a decay.
  if (kind.id.starts_with("schedule_free") && !spec.has_lr_scheduler_type()) {
    const bool needs_warm_up =
        kind.id == "schedule_free_adamw" && spec.warmup_steps() > 0 && spec.warmup_steps() < 1;
    spec.set_lr_scheduler_type(needs_warm_up ? "constant_with_warmup" : "constant");
  }
  if (spec.learning_rate() > 1)
    notices.push_back(
        fmt::format("learning_rate is {:g}, which ruins a model; usual rates are from 1e-5 to 1e-3",
                    spec.learning_rate()));
  if (kind.id.starts_with("schedule_free") && spec.adam_beta1() == 0)
    refuse("{} needs an adam_beta1 above 0", spec.optim());
  if (kind.arguments.contains("nesterov") && choice.get<bool>("nesterov") &&
      (choice.get<double>("momentum") == 0 || choice.get<double>("dampening") != 0)) {
    refuse("optim_args: nesterov needs a momentum and no dampening");
  }
}

}  // namespace

bool names_module(const std::string& target, const std::string& module) {
  if (target.size() > kLongestTarget)
    refuse("optim_target_modules: a name may have {} bytes", kLongestTarget);
  return target == "all-linear" || target == "all_linear" ||
         module.find(target) != std::string::npos ||
         Pattern(target, "optim_target_modules").matches(module);
}

OptimizerChoice::OptimizerChoice(const v1::JobSpec& spec)
    : kind_(find_kind(spec.optim())),
      targets_(spec.optim_target_modules().begin(), spec.optim_target_modules().end()) {
  const Names settings =
      absl::StrSplit(absl::StrReplaceAll(spec.optim_args(), {{" ", ""}}), ',', absl::SkipEmpty());
  for (const std::string& setting : settings) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(setting, absl::MaxSplits('=', 1));
    const auto argument = kind_.arguments.find(parts.first);
    if (argument == kind_.arguments.end()) {
      const std::string known = fmt::to_string(fmt::join(std::views::keys(kind_.arguments), ", "));
      refuse("optim_args: {} does not take '{}'; it takes {}", spec.optim(), parts.first,
             known.empty() ? "none" : known + ", each as NAME=VALUE");
    }
    if (const std::string expected = assign(argument->second, parts.second); !expected.empty())
      refuse("optim_args: {} must be {}, got '{}'", parts.first, expected, parts.second);
  }
}

bool OptimizerChoice::projects(const std::string& module) const {
  return projects() && std::ranges::any_of(targets_, [&](const auto& target) {
           return names_module(target, module);
         });
}

OptimizerChoice::Sides OptimizerChoice::projected_sides(std::int64_t rows,
                                                        std::int64_t columns) const {
  const std::string type = get<Names>("proj_type").front();
  if (type == "full") return {true, true};
  const bool cuts_rows =
      type.ends_with("std") ? (rows < columns) == (type == "std") : type == "left";
  return {cuts_rows, !cuts_rows};
}

void resolve_optimizer(v1::JobSpec& spec, Problems& problems, std::vector<std::string>& notices) {
  if (spec.adafactor()) {
    if (spec.has_optim() && spec.optim() != "adafactor")
      notices.push_back(
          fmt::format("optim: {} has no effect: the key adafactor wins over it", spec.optim()));
    spec.set_optim("adafactor");
  }
  spec.clear_adafactor();
  problems.collect([&] { check(spec, notices); });
}

}  // namespace hone::spec
