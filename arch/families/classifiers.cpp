#include "arch/families/classifiers.h"

#include <fmt/ranges.h>

#include <ranges>

#include "arch/families/config_fields.h"

namespace hone::arch {
namespace {

// The starts of the names of their classes.
const std::map<std::string, std::string>& scoring_decoders() {
  static const std::map<std::string, std::string> kClasses = {{"gemma2", "Gemma2"},
                                                              {"gemma3", "Gemma3"},
                                                              {"gemma3_text", "Gemma3Text"},
                                                              {"gpt2", "GPT2"},
                                                              {"gpt_oss", "GptOss"},
                                                              {"llama", "Llama"},
                                                              {"ministral", "Ministral"},
                                                              {"ministral3", "Ministral3"},
                                                              {"mistral", "Mistral"},
                                                              {"mixtral", "Mixtral"},
                                                              {"olmo2", "Olmo2"},
                                                              {"olmo3", "Olmo3"},
                                                              {"phi3", "Phi3"},
                                                              {"qwen2", "Qwen2"},
                                                              {"qwen3", "Qwen3"},
                                                              {"qwen3_5", "Qwen3_5"},
                                                              {"qwen3_5_text", "Qwen3_5Text"},
                                                              {"qwen3_moe", "Qwen3Moe"},
                                                              {"smollm3", "SmolLM3"}};
  return kClasses;
}

std::vector<std::string> read_labels(Fields& config) {
  constexpr std::int64_t kMostLabels = 1 << 20;
  const Json named = config.get("id2label", Json::object());
  if (!named.is_object()) refuse("config.json: id2label must be an object");
  std::vector<std::string> labels(named.empty() ? read_size(config, "num_labels", 2, kMostLabels)
                                                : named.size());
  const nlohmann::json by_number = named;
  for (std::size_t number = 0; number < labels.size(); ++number) {
    const nlohmann::json name = by_number.value(std::to_string(number), nlohmann::json());
    if (!named.empty() && name.is_null()) refuse("config.json: id2label lacks {}", number);
    labels[number] = name.is_null()     ? fmt::format("LABEL_{}", number)
                     : name.is_string() ? name.get<std::string>()
                                        : name.dump();
  }
  return labels;
}

ScoreHead::Problem read_problem(Fields& config, std::size_t labels) {
  const auto type = config.get<std::string>("problem_type", kProblemTypes.at(labels == 1 ? 0 : 1));
  const auto* const found = std::ranges::find(kProblemTypes, type);
  if (found == kProblemTypes.end())
    refuse("config.json: problem_type must be one of {}", fmt::join(kProblemTypes, ", "));
  return static_cast<ScoreHead::Problem>(found - kProblemTypes.begin());
}

}  // namespace

void offer_score_head(Architecture& model) {
  if (model.gives_scores) return;
  model.score_head.reset();
  if (const auto found = scoring_decoders().find(model.model_type);
      found != scoring_decoders().end())
    model.score_head = {found->second + kScoringSuffix};
}

bool asks_for_scores(const Json& config) {
  const Json classes = config.value("architectures", Json());
  return classes.is_array() && std::ranges::any_of(classes, [](const Json& name) {
           return name.is_string() && name.get_ref<const std::string&>().ends_with(kScoringSuffix);
         });
}

void give_scores(Architecture& model, const Json& config) {
  if (!model.score_head) {
    refuse("{} cannot be a classifier or a reward model; BERT and its kin can, and {}",
           model.model_type, fmt::join(scoring_decoders() | std::views::keys, ", "));
  }
  model.carry_towers();
  Fields fields(config, "config.json");
  ScoreHead& head = *model.score_head;
  head.labels = read_labels(fields);
  head.problem = read_problem(fields, head.labels.size());
  head.deviation = fields.get("initializer_range", head.deviation);
  Fields text(fields.get("text_config", Json::object()), "config.json: text_config");
  auto pad = fields.find<std::int64_t>("pad_token_id");
  if (!pad) pad = text.find<std::int64_t>("pad_token_id");
  if (pad && *pad >= 0 && *pad < model.vocab_size()) head.pad_token = *pad;

  if (!model.gives_scores) model.files.other_heads = {model.head.path + "."};
  model.files.saves_tying = false;
  model.head = {.path = head.output_path};
  model.gives_scores = true;
  model.router_aux_loss_coef.reset();
  model.gguf.reset();
}

}  // namespace hone::arch
