#include "common/spec/adapters.h"

#include <absl/strings/numbers.h>

#include <set>

#include "common/base/text.h"
#include "common/spec/data_parts.h"
#include "common/spec/keys.h"

namespace hone::spec {
namespace {

constexpr int kMostNewTokens = 65536;

// Those that an adapter's config holds.
std::vector<const Field*> config_keys_in(const v1::JobSpec& spec) {
  std::vector<const Field*> fields;
  for (const char* key : {"lora_r", "lora_alpha", "lora_dropout", "lora_target_modules",
                          "lora_target_parameters", "modules_to_save", "use_rslora", "use_dora",
                          "rank_pattern", "alpha_pattern", "trainable_token_indices"}) {
    const Field* field = find_field(key);
    if (field->cpp_type() == Field::CPPTYPE_BOOL
            ? v1::JobSpec::GetReflection()->GetBool(spec, field)
            : is_set(spec, *field))
      fields.push_back(field);
  }
  return fields;
}

void check_new_tokens(const v1::JobSpec& spec, Problems& problems) {
  if (!adds_tokens(spec)) return;
  if (!trains(spec)) problems.add("new tokens need rows to train on");
  if (spec.added_tokens_size() + spec.additional_special_tokens_size() > kMostNewTokens)
    return problems.add("a job can add {} tokens", kMostNewTokens);
  std::set<std::string> seen;
  for (const auto* tokens : {&spec.added_tokens(), &spec.additional_special_tokens()}) {
    for (const std::string& token : *tokens) {
      if (token.empty()) problems.add("a new token cannot be empty");
      if (!seen.insert(token).second) problems.add("the new token {:?} is given twice", token);
    }
  }
}

}  // namespace

void resolve_adapter(v1::JobSpec& spec, Problems& problems, std::vector<std::string>& notices) {
  check_new_tokens(spec, problems);
  problems.collect([&] { listed_token_ids(spec); });
  const bool turned_off = spec.has_use_peft() && !spec.use_peft();
  if (turned_off && spec.has_adapter_name_or_path()) {
    problems.add("use_peft is false, but adapter_name_or_path is set");
  }
  const std::vector<const Field*> given = config_keys_in(spec);
  if (!given.empty() && (turned_off || spec.has_adapter_name_or_path())) {
    notices.emplace_back(turned_off
                             ? "the LoRA keys have no effect: use_peft is false"
                             : "the LoRA keys have no effect: the adapter's config sets them");
    for (const Field* field : given) v1::JobSpec::GetReflection()->ClearField(&spec, field);
  } else if (!given.empty() && !uses_lora(spec)) {
    problems.add("LoRA keys are set, but LoRA is off: set lora_r or use_peft");
  }
  if (spec.loraplus_lr_ratio() != 1 && !uses_lora(spec))
    problems.add("loraplus_lr_ratio is for an adapter: set lora_r or use_peft");
}

void check_quantisation(const v1::JobSpec& spec, Problems& problems,
                        std::vector<std::string>& notices) {
  if (!spec.load_in_4bit() && (spec.has_use_bnb_nested_quant() || spec.has_bnb_4bit_quant_type()))
    notices.emplace_back("the keys of 4-bit weights have no effect: load_in_4bit is false");
  if (!quantises(spec)) return;
  if (spec.load_in_4bit() && spec.load_in_8bit())
    problems.add("load_in_4bit and load_in_8bit cannot both be true");
  const int bits = spec.load_in_4bit() ? 4 : 8;
  if (trains(spec) && !uses_lora(spec))
    problems.add("load_in_{0}bit needs an adapter, as {0}-bit weights are frozen: set lora_r",
                 bits);
  if (spec.dtype() == "fp8") problems.add("load_in_{}bit does not go with dtype: fp8", bits);
}

bool uses_lora(const v1::JobSpec& spec) {
  return spec.has_lora_r() || spec.use_peft() || spec.has_adapter_name_or_path();
}

bool adds_tokens(const v1::JobSpec& spec) {
  return !spec.added_tokens().empty() || !spec.additional_special_tokens().empty();
}

bool quantises(const v1::JobSpec& spec) { return spec.load_in_4bit() || spec.load_in_8bit(); }

std::vector<std::int32_t> listed_token_ids(const v1::JobSpec& spec) {
  std::vector<std::int32_t> ids;
  for (const std::string& text : spec.trainable_token_indices()) {
    if (plain_name(text) == "none" && spec.trainable_token_indices_size() == 1) break;
    if (!absl::SimpleAtoi(text, &ids.emplace_back()) || ids.back() < 0)
      refuse("trainable_token_indices: '{}' is no token's id; added_tokens takes their texts",
             text);
  }
  return ids;
}

}  // namespace hone::spec
