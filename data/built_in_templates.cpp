#include "data/built_in_templates.h"

namespace hone::data {
namespace {

constexpr const char* kAlpaca = R"({{- bos_token or '' }}
{%- if messages[0].role != 'system' %}
  {{- 'Below is an instruction that describes a task. ' }}
  {{- 'Write a response that appropriately completes the request.\n\n' }}
{%- endif %}
{%- for turn in messages %}
  {%- if turn.role == 'assistant' %}
    {{- '### Response:\n' ~ turn.content ~ eos_token ~ ('' if loop.last else '\n\n') }}
  {%- else %}
    {{- ('' if turn.role == 'system' else '### Instruction:\n') ~ turn.content ~ '\n\n' }}
  {%- endif %}
{%- endfor %}
{{- '### Response:\n' if add_generation_prompt else '' }})";

constexpr const char* kChatMl = R"({%- for turn in messages %}
  {{- '<|im_start|>' ~ turn.role ~ '\n' ~ turn.content ~ '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' }})";

constexpr const char* kGemma = R"({{- bos_token or '' }}
{%- set lead = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' %}
{%- for turn in messages[1 if lead else 0:] %}
  {{- '<start_of_turn>' ~ ('model' if turn.role == 'assistant' else turn.role) ~ '\n' }}
  {{- (lead if loop.first else '') ~ turn.content | trim ~ '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt else '' }})";

constexpr const char* kLlama3 = R"({{- bos_token or '' }}
{%- for turn in messages %}
  {{- '<|start_header_id|>' ~ turn.role ~ '<|end_header_id|>\n\n' }}
  {{- turn.content | trim ~ '<|eot_id|>' }}
{%- endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt else '' }})";

constexpr const char* kMistral = R"({{- bos_token or '' }}
{%- set lead = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' %}
{%- for turn in messages[1 if lead else 0:] %}
  {%- if turn.role == 'assistant' %}
    {{- ' ' ~ turn.content ~ eos_token }}
  {%- else %}
    {{- ' [INST] ' ~ (lead if loop.first else '') ~ turn.content ~ ' [/INST]' }}
  {%- endif %}
{%- endfor %})";

}  // namespace

const std::map<std::string, std::string>& built_in_templates() {
  static const std::map<std::string, std::string> kTemplates = {{"alpaca", kAlpaca},
                                                                {"chatml", kChatMl},
                                                                {"gemma", kGemma},
                                                                {"llama3", kLlama3},
                                                                {"mistral", kMistral}};
  return kTemplates;
}

}  // namespace hone::data
