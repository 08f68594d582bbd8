// Which of a model's weights an adapter's config means, by PEFT's rules.
#include <cmath>
#include <set>

#include "arch/lora_config.h"
#include "arch/modules.h"
#include "common/base/pattern.h"
#include "common/base/text.h"

namespace hone::arch {
namespace {

// A name in `modules_to_save` is the end of a module's path. Outside the text stacks, it may also
// name a module that holds others, such as the whole tower.
bool is_saved_as(const Module& module, const Module::Part& part, const std::string& name) {
  const std::string path = parent_of(module.weight_name(part));
  // PEFT finds any end of a name, and so `pre_classifier` by `classifier`.
  if (module.in_score_head) return (path + ".").find(name + ".") != std::string::npos;
  // Only the experts' module holds nothing but its bare tensors.
  const bool is_stray = module.kind == Module::Kind::kBareTensor && last_part(path) != "experts";
  return is_text(module.role) ? !is_stray && path_ends_with(path, name)
                              : (path + ".").find("." + name + ".") != std::string::npos;
}

bool is_saved(const Module& module, const Module::Part& part,
              const std::vector<std::string>& names) {
  return std::ranges::any_of(names,
                             [&](const auto& name) { return is_saved_as(module, part, name); });
}

template <class Matcher>
void refuse_unmatched(const char* key, const std::vector<std::string>& wanted,
                      const std::vector<Module>& modules, const Matcher& matches) {
  for (const std::string& name : wanted) {
    std::set<std::string> known;
    bool is_matched = false;
    for (const Module& module : modules) {
      for (const Module::Part& part : module.parts) {
        is_matched |= matches(module, part, name);
        if (module.kind != Module::Kind::kBareTensor)
          known.insert(last_part(parent_of(module.weight_name(part))));
      }
    }
    if (!is_matched)
      refuse("{}: '{}' matches none of the modules {}{}", key, name, fmt::join(known, ", "),
             suggestion(name, {known.begin(), known.end()}));
  }
}

// To PEFT these are parameters, and not modules.
bool is_parameter(const Module& module) {
  return module.kind == Module::Kind::kRouter || module.kind == Module::Kind::kExperts;
}

// Such as `experts.down_proj`.
std::string short_name(const Module& parameter) {
  const std::string name = parameter.weight_name(parameter.parts.front());
  return last_part(parent_of(name)) + "." + last_part(name);
}

std::optional<double> find_in_patterns(const Json& patterns, const std::string& name) {
  for (const auto& [end, value] : patterns.items()) {
    if (Pattern(fmt::format(R"((.*\.)?({}))", end), "adapter_config.json").matches(name))
      return value.get<double>();
  }
  return std::nullopt;
}

double scale_for(double alpha, std::int64_t rank, bool rank_stabilised) {
  return alpha / (rank_stabilised ? std::sqrt(rank) : static_cast<double>(rank));
}

// The names that a router or a stack of experts had when it was made of linear layers.
std::vector<std::string> old_names_of(const Module& module) {
  return module.kind == Module::Kind::kRouter ? std::vector{last_part(module.path())}
                                              : module.pieces;
}

// A stack that fuses two such layers gets twice the rank and twice the alpha.
void move_to_parameters(LoraConfig& config, const Module& module) {
  const std::vector<std::string> old_names = old_names_of(module);
  const std::string name = module.kind == Module::Kind::kRouter ? old_names.front() + ".weight"
                                                                : last_part(module.path());
  std::set<std::string> named;
  for (const std::string& target : config.targets) {
    const std::string end = last_part(target);
    if (std::ranges::count(old_names, end) == 0) continue;
    named.insert(end);
    const std::string parameter = target.substr(0, target.size() - end.size()) + name;
    const bool is_new = std::ranges::count(config.target_parameters, parameter) == 0;
    if (is_new && path_ends_with(module.weight_name(module.parts.front()), parameter))
      config.target_parameters.push_back(parameter);
  }
  if (named.empty() || old_names.size() == 1) return;
  if (named.size() < old_names.size())
    refuse("lora_target_modules: the experts have {} as one matrix, so name both or neither",
           fmt::join(old_names, " and "));
  config.rank_pattern[R"(.*\.)" + name] = config.rank * std::ssize(old_names);
  config.alpha_pattern[R"(.*\.)" + name] = config.alpha * std::ssize(old_names);
}

bool names_a_linear_layer(const std::string& target, const std::vector<Module>& modules) {
  return std::ranges::any_of(modules, [&](const Module& module) {
    return module.is_text_linear() && std::ranges::any_of(module.parts, [&](const auto& part) {
             return path_ends_with(part.path, target);
           });
  });
}

void refuse_if_only_a_parameter(const std::string& target, const std::vector<Module>& modules) {
  for (const Module& module : modules) {
    const bool is_meant = is_parameter(module) && (path_ends_with(module.path(), target) ||
                                                   std::ranges::count(module.pieces, target) > 0);
    if (is_meant && !names_a_linear_layer(target, modules))
      refuse(
          "lora_target_modules: '{}' is no linear layer of this model; name {} in "
          "lora_target_parameters",
          target, short_name(module));
  }
}

void check_patterns(const char* key, const Json& patterns, const LoraConfig& config,
                    const std::vector<Module>& modules) {
  for (const auto& [end, value] : patterns.items()) {
    const Json alone = {{end, value}};
    const auto has_it = [&](const Module& module) {
      return std::ranges::any_of(module.parts, [&](const Module::Part& part) {
        return config.adapts(module, part) && find_in_patterns(alone, part.path);
      });
    };
    if (std::ranges::none_of(modules, has_it))
      refuse("{}: '{}' matches none of the layers that LoRA adapts", key, end);
  }
}

// An expression that matches nothing stays, to be refused.
void write_out_expressions(LoraConfig& config, const std::vector<Module>& modules) {
  std::vector<std::string> names;
  for (const std::string& target : config.targets) {
    const std::size_t before = names.size();
    if (target.find_first_of(R"(*+?|()[]{}\^$)") != std::string::npos) {
      const Pattern expression(target, "lora_target_modules");
      for (const Module& module : modules) {
        for (const Module::Part& part : module.parts) {
          if (module.is_product() && !is_parameter(module) && is_text(module.role) &&
              expression.matches(part.path))
            names.push_back(part.path);
        }
      }
    }
    if (names.size() == before) names.push_back(target);
  }
  config.targets = names;
}

void check_parameters(const LoraConfig& config, const std::vector<Module>& modules) {
  std::set<std::string> known;
  for (const Module& module : modules) {
    const std::string name = module.weight_name(module.parts.front());
    if (is_parameter(module)) known.insert(short_name(module));
    if (is_parameter(module) && config.adapts(module) && config.is_dora)
      refuse("as in PEFT, DoRA cannot adapt {}: name only linear layers in lora_target_modules",
             name);
    if (is_parameter(module) && config.adapts(module) && config.dropout > 0)
      refuse("as in PEFT, LoRA on {} cannot have dropout: set lora_dropout to 0", name);
  }
  for (const std::string& target : config.target_parameters) {
    const auto is_named = [&](const Module& module) {
      return is_parameter(module) &&
             path_ends_with(module.weight_name(module.parts.front()), target);
    };
    if (known.empty())
      refuse(
          "lora_target_parameters is for experts, which the model lacks; use lora_target_modules");
    if (std::ranges::none_of(modules, is_named))
      refuse("lora_target_parameters: '{}' matches none of {}{}", target, fmt::join(known, ", "),
             suggestion(target, {known.begin(), known.end()}));
  }
}

}  // namespace

bool LoraConfig::adapts(const Module& module, const Module::Part& part) const {
  if (is_saved(module, part, modules_to_save)) return false;
  if (is_parameter(module)) return ends_with_any(module.weight_name(part), target_parameters);
  if (!module.is_product() || module.has_bare_name) return false;
  if (pattern) return Pattern(*pattern, "adapter_config.json: target_modules").matches(part.path);
  return (is_text(module.role) || !only_in_text) && ends_with_any(part.path, targets);
}

LoraTerm LoraConfig::term_for(const Module& module, const Module::Part& part) const {
  LoraTerm term = term_for(part.path, part.rows / module.experts, module.columns);
  if (module.kind != Module::Kind::kExperts) return term;
  // PEFT wraps the experts' module once for each parameter, and for `down_proj` last.
  const std::string owner = parent_of(part.path);
  const std::string last = owner + ".down_proj";
  const bool is_inner = part.path != last && ends_with_any(last, target_parameters);
  term.path = is_inner ? owner + ".base_layer" : owner;
  term.down_shape[0] = term.up_shape[1] = term.rank * module.experts;
  return term;
}

LoraTerm LoraConfig::term_for(const std::string& path, std::int64_t outputs,
                              std::int64_t inputs) const {
  const auto own_rank =
      static_cast<std::int64_t>(find_in_patterns(rank_pattern, path).value_or(rank));
  const double own_alpha = find_in_patterns(alpha_pattern, path).value_or(alpha);
  return {path,
          own_rank,
          scale_for(own_alpha, own_rank, rank_stabilised),
          {own_rank, inputs},
          {outputs, own_rank}};
}

const std::vector<std::int32_t>* LoraConfig::tokens_of(const Module& module) const {
  for (const auto& [end, ids] : trainable_tokens) {
    if (module.unit == 0 && path_ends_with(module.path(), end)) return &ids;
  }
  return nullptr;
}

std::optional<std::string> LoraConfig::obstacle_to_token_rows(const Architecture& model) const {
  if (model.seq2seq) return "the encoder and the decoder share them; train every weight";
  for (const Module& module : modules_of(model)) {
    if (!model.is_vocabulary(module)) continue;
    if (adapts(module))
      return fmt::format("LoRA adapts {}; leave it out of lora_target_modules", module.path());
    if (saves(module))
      return fmt::format("modules_to_save has {}; name both {} and {} there, or neither",
                         module.path(), last_part(model.decoder().table_path()), model.head.path);
  }
  return std::nullopt;
}

bool LoraConfig::adapts(const Module& module) const {
  return std::ranges::any_of(module.parts, [&](const auto& part) { return adapts(module, part); });
}

bool LoraConfig::saves(const Module& module) const {
  return is_saved(module, module.parts.front(), modules_to_save);
}

void LoraConfig::check_modules(const Architecture& model) const {
  std::vector<Module> modules = modules_of(model);
  std::erase_if(modules,
                [](const Module& module) { return module.is_unused || module.is_constant; });
  bool trains = false;
  for (const Module& module : modules) {
    for (const Module::Part& part : module.parts) {
      if (is_saved(module, part, modules_to_save) != saves(module))
        refuse("modules_to_save: {} is fused with its neighbours, so name all of them or none",
               part.path);
    }
    trains |= saves(module) || adapts(module);
  }
  check_parameters(*this, modules);
  if (const auto obstacle = trainable_tokens.empty() ? std::nullopt : obstacle_to_token_rows(model))
    refuse("the adapter's trainable_token_indices are not supported, as {}", *obstacle);
  if (!is_from_peft) {
    check_patterns("rank_pattern", rank_pattern, *this, modules);
    check_patterns("alpha_pattern", alpha_pattern, *this, modules);
    for (const std::string& target : targets) refuse_if_only_a_parameter(target, modules);
    refuse_unmatched("modules_to_save", modules_to_save, modules, is_saved_as);
    std::erase_if(modules, [&](const Module& module) {
      return !module.is_product() || is_parameter(module) ||
             (only_in_text && !is_text(module.role));
    });
    refuse_unmatched("lora_target_modules", targets, modules,
                     [](const Module&, const Module::Part& part, const std::string& end) {
                       return path_ends_with(part.path, end);
                     });
  }
  if (!trains) refuse("the adapter's target_modules match nothing");
}

void LoraConfig::write_out_targets(const Architecture& model) {
  const std::vector<Module> modules = modules_of(model);
  if (!is_from_peft) write_out_expressions(*this, modules);
  const bool takes_all = std::erase(targets, "all-linear") > 0;
  std::set<std::string> old_names;
  for (const Module& module : modules) {
    if (!is_parameter(module) || !model.peft_finds_experts) continue;
    for (const std::string& name : old_names_of(module)) {
      if (old_names.insert(name).second && takes_all) targets.push_back(name);
    }
    move_to_parameters(*this, module);
  }
  // Dense blocks may have linear layers of those names too.
  std::erase_if(targets, [&](const std::string& target) {
    return old_names.contains(last_part(target)) && !target_parameters.empty() &&
           !names_a_linear_layer(target, modules);
  });
  for (const Module& module : modules) {
    if (!takes_all || !module.is_text_linear() || module.in_score_head) continue;
    for (const Module::Part& part : module.parts) {
      if (!ends_with_any(part.path, targets)) targets.push_back(last_part(part.path));
    }
  }
}

std::string LoraConfig::describe_experts(const Architecture& model) const {
  std::vector<std::string> names;
  std::int64_t stacks = 0;
  std::int64_t covered = 0;
  for (const Module& module : modules_of(model)) {
    if (module.kind != Module::Kind::kExperts) continue;
    if (++stacks <= 2) names.push_back(short_name(module));
    covered += adapts(module) || saves(module) ? 1 : 0;
  }
  if (covered == stacks) return "the adapter covers the experts";
  return fmt::format(
      "the adapter covers {} of the experts; lora_target_parameters: [{}] covers all",
      covered == 0 ? "none" : fmt::format("{} of the {} matrices", covered, stacks),
      fmt::join(names, ", "));
}

bool LoraConfig::can_share(const Architecture& model) const {
  if (is_dora || !trainable_tokens.empty() || !modules_to_save.empty() ||
      !target_parameters.empty() || model.gives_scores)
    return false;
  return std::ranges::all_of(modules_of(model), [&](const Module& module) {
    return !adapts(module) ||
           (module.in_text_block() && module.role == Role::kDecoder && !module.reads_source);
  });
}

bool LoraConfig::unties_embeddings(const Architecture& model) const {
  return ends_with_any(model.head.path, modules_to_save) ||
         ends_with_any(model.decoder().table_path(), modules_to_save);
}

std::int64_t LoraConfig::highest_rank() const {
  std::int64_t highest = rank;
  for (const Json& other : rank_pattern) highest = std::max(highest, other.get<std::int64_t>());
  return highest;
}

double LoraConfig::scale() const { return scale_for(alpha, rank, rank_stabilised); }

}  // namespace hone::arch
