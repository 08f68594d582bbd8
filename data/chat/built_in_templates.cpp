#include "data/chat/built_in_templates.h"

namespace hone::data {
namespace {

// Opens each of them. It sets `system`, the text of the first message with the tools, or none; and
// `turns`, the other messages. `role_of` and `text_of` write calls and results in Hermes' tags,
// which llama.cpp and vLLM read.
constexpr const char* kTools = R"({%- macro role_of(turn) %}
    {{- 'user' if turn.role in ['tool', 'ipython', 'function'] else turn.role }}
{%- endmacro %}
{%- macro text_of(turn) %}
    {%- if turn.role in ['tool', 'ipython', 'function'] %}
        {{- '<tool_response>\n' ~ (turn.content if turn.content is string else turn.content | tojson) ~ '\n</tool_response>' }}
    {%- else %}
        {{- turn.content or '' }}
    {%- endif %}
    {%- for entry in turn.tool_calls or [] %}
        {%- set wanted = entry.function or entry %}
        {{- '\n' if turn.content or not loop.first else '' }}
        {{- '<tool_call>\n{"name": ' ~ wanted.name | tojson ~ ', "arguments": ' }}
        {{- wanted.arguments if wanted.arguments is string else (wanted.arguments or {}) | tojson }}
        {{- '}\n</tool_call>' }}
    {%- endfor %}
{%- endmacro %}
{%- macro offer(tools) %}
    {{- 'You can use these tools:\n<tools>\n' }}
    {%- for tool in tools %}
        {{- tool | tojson ~ '\n' }}
    {%- endfor %}
    {{- '</tools>\nTo use one, write:\n<tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>' }}
{%- endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{%- set turns = messages[1:] if has_system else messages %}
{%- set system = messages[0].content if has_system else none %}
{%- set system = (system ~ '\n\n' if system else '') ~ offer(tools) if tools else system %}
)";

constexpr const char* kAlpaca = R"({{- bos_token or '' }}
{%- if system is none %}
    {{- 'Below is an instruction that describes a task. ' }}
    {{- 'Write a response that appropriately completes the request.\n\n' }}
{%- else %}
    {{- system ~ '\n\n' }}
{%- endif %}
{%- for turn in turns %}
    {%- if turn.role == 'assistant' %}
        {{- '### Response:\n' ~ text_of(turn) ~ eos_token ~ ('' if loop.last else '\n\n') }}
    {%- else %}
        {{- ('' if turn.role == 'system' else '### Instruction:\n') ~ text_of(turn) ~ '\n\n' }}
    {%- endif %}
{%- endfor %}
{{- '### Response:\n' if add_generation_prompt else '' }})";

constexpr const char* kChatMl =
    R"({{- '' if system is none else '<|im_start|>system\n' ~ system ~ '<|im_end|>\n' }}
{%- for turn in turns %}
    {{- '<|im_start|>' ~ role_of(turn) ~ '\n' ~ text_of(turn) ~ '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' }})";

constexpr const char* kGemma = R"({{- bos_token or '' }}
{%- set lead = '' if system is none else system ~ '\n\n' %}
{%- for turn in turns %}
    {{- '<start_of_turn>' ~ ('model' if turn.role == 'assistant' else role_of(turn)) ~ '\n' }}
    {{- (lead if loop.first else '') ~ text_of(turn) | trim ~ '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt else '' }})";

constexpr const char* kLlama3 = R"({{- bos_token or '' }}
{%- if system is not none %}
    {{- '<|start_header_id|>system<|end_header_id|>\n\n' ~ system | trim ~ '<|eot_id|>' }}
{%- endif %}
{%- for turn in turns %}
    {{- '<|start_header_id|>' ~ role_of(turn) ~ '<|end_header_id|>\n\n' }}
    {{- text_of(turn) | trim ~ '<|eot_id|>' }}
{%- endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt else '' }})";

constexpr const char* kMistral = R"({{- bos_token or '' }}
{%- set lead = '' if system is none else system ~ '\n\n' %}
{%- for turn in turns %}
    {%- if turn.role == 'assistant' %}
        {{- ' ' ~ text_of(turn) ~ eos_token }}
    {%- else %}
        {{- ' [INST] ' ~ (lead if loop.first else '') ~ text_of(turn) ~ ' [/INST]' }}
    {%- endif %}
{%- endfor %})";

// The forms that Cambrian was trained on, to the byte. An image goes before its turn's text.
constexpr const char* kCambrian = R"({%- macro asked(turn) %}
    {%- set pieces = text_of(turn).split('<image>') %}
    {%- if pieces | length == 1 %}
        {{- pieces[0] }}
    {%- else %}
        {{- ('<image>\n' * (pieces | length - 1) ~ pieces | join | trim) | trim }}
    {%- endif %}
{%- endmacro %}
{%- set role = ['You are Cambrian, a highly intelligent multimodal AI trained by NYU Vision X. ',
    'As a multimodal AI, you have the ability to process and analyze images. Whenever an image is present in the conversation, very carefully examine it and consider its content when formulating your response.',
    'You should give concise responses to very simple questions, but provide thorough responses to more complex and open-ended questions.'] %}
)";

constexpr const char* kCambrianLlama3 =
    R"({{- '<|begin_of_text|><|start_header_id|>system<|end_header_id|>' }}
{{- (role | join('\n    ') ~ ' ' if system is none else system) ~ '<|eot_id|>' }}
{%- for turn in turns %}
    {{- '<|start_header_id|>' ~ role_of(turn) ~ '<|end_header_id|>' ~ asked(turn) ~ '<|eot_id|>' }}
{%- endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>' if add_generation_prompt else '' }})";

constexpr const char* kCambrianChatMl = R"({{- '<|im_start|>system\n' }}
{{- (role[0] ~ role[1] ~ ' ' ~ role[2] if system is none else system) ~ '<|im_end|>' }}
{%- for turn in turns %}
    {{- '<|im_start|>' ~ role_of(turn) ~ '\n' ~ asked(turn) ~ '<|im_end|>' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' }})";

constexpr const char* kCambrianPhi3 =
    R"({{- '<|system|>\n' ~ ('You are a helpful AI assistant.' if system is none else system) ~ '<|end|>' }}
{%- for turn in turns %}
    {{- '\n<|' ~ role_of(turn) ~ '|>\n' ~ asked(turn) ~ '<|end|>' }}
{%- endfor %}
{{- '\n<|assistant|>\n' if add_generation_prompt else '' }})";

constexpr const char* kCambrianVicuna = R"({%- if system is none %}
    {{- 'A chat between a curious user and an artificial intelligence assistant. ' }}
    {{- "The assistant gives helpful, detailed, and polite answers to the user's questions. " }}
{%- else %}
    {{- system ~ ' ' }}
{%- endif %}
{%- for turn in turns %}
    {{- role_of(turn) | upper ~ ': ' ~ asked(turn) ~ (eos_token if turn.role == 'assistant' else ' ') }}
{%- endfor %}
{{- 'ASSISTANT:' if add_generation_prompt else '' }})";

}  // namespace

const std::map<std::string, std::string>& built_in_templates() {
  static const std::string kLead = kTools;
  static const std::map<std::string, std::string> kTemplates = {
      {"alpaca", kLead + kAlpaca},
      {"cambrian_chatml", kLead + kCambrian + kCambrianChatMl},
      {"cambrian_llama3", kLead + kCambrian + kCambrianLlama3},
      {"cambrian_phi3", kLead + kCambrian + kCambrianPhi3},
      {"cambrian_vicuna", kLead + kCambrian + kCambrianVicuna},
      {"chatml", kLead + kChatMl},
      {"gemma", kLead + kGemma},
      {"llama3", kLead + kLlama3},
      {"mistral", kLead + kMistral}};
  return kTemplates;
}

}  // namespace hone::data
