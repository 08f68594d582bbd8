#include "arch/layers/score_head.h"

namespace hone::arch {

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
