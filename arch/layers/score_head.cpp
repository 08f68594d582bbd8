#include "arch/layers/score_head.h"

#include <algorithm>

namespace hone::arch {

bool ScoreHead::names_its_labels() const {
  return !std::ranges::all_of(labels,
                              [](const std::string& name) { return name.starts_with("LABEL_"); });
}

bool ScoreHead::suits(const std::vector<std::string>& others) const {
  return others.size() == labels.size() &&
         (labels.size() == 1 || others == labels || !names_its_labels());
}

Json ScoreHead::settings() const {
  // Sorted, not ordered: there may be too many keys for Json.
  nlohmann::json names;
  nlohmann::json numbers;
  for (std::size_t number = 0; number < labels.size(); ++number) {
    names[std::to_string(number)] = labels[number];
    numbers[labels[number]] = number;
  }
  Json config = {{"architectures", Json::array({class_name})},
                 {"id2label", names},
                 {"label2id", numbers},
                 {"problem_type", kProblemTypes.at(static_cast<int>(problem))}};
  if (pad_token) config["pad_token_id"] = *pad_token;
  return config;
}

}  // namespace hone::arch
