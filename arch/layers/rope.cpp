#include "arch/layers/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace hone::arch {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Divides a share of the frequency by `factor`.
void slow_down(float& frequency, double factor, double share) {
  frequency = static_cast<float>(frequency * std::lerp(1, 1 / factor, std::clamp(share, 0., 1.)));
}

// Pairs that turn only a few times within the original context are slowed; fast ones are kept.
void apply_llama3(Rope& rope, Fields& options, double original_context) {
  const auto factor = options.require<double>("factor");
  const auto few_turns = options.require<double>("low_freq_factor");
  const auto many_turns = options.require<double>("high_freq_factor");
  for (float& frequency : rope.frequencies) {
    const double turns = original_context * frequency / kTurn;
    slow_down(frequency, factor, (many_turns - turns) / (many_turns - few_turns));
  }
}

// The same idea, blended by the index of the pair, with louder attention to make up for it.
void apply_yarn(Rope& rope, Fields& options, double theta, double original_context,
                double context) {
  const double factor = options.get("factor", context / original_context);
  const auto gain = [&](double strength) {
    return factor <= 1 ? 1 : 1 + 0.1 * strength * std::log(factor);
  };
  const double strength = options.get("mscale", 0.0);
  const double divisor = options.get("mscale_all_dim", 0.0);
  rope.amplitude = options.get(
      "attention_factor", strength != 0 && divisor != 0 ? gain(strength) / gain(divisor) : gain(1));

  const auto pairs = static_cast<double>(rope.frequencies.size());
  const auto pair_with = [&](double turns) {
    return pairs * std::log(original_context / (turns * kTurn)) / std::log(theta);
  };
  double first = pair_with(options.get("beta_fast", 32.0));
  double last = pair_with(options.get("beta_slow", 1.0));
  if (options.get("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  for (double pair = 0; float& frequency : rope.frequencies) {
    slow_down(frequency, factor, (pair++ - first) / (last == first ? 0.001 : last - first));
  }
}

}  // namespace

Rope read_rope(Fields& config, std::int64_t head_dim, std::int64_t context) {
  Json parameters = config.get("rope_scaling", Json::object());
  if (parameters.empty()) parameters = config.get("rope_parameters", Json::object());
  Fields options(parameters, "config.json: rope");
  const auto either = [&](const std::string& key, double fallback) {
    return options.get(key, config.get(key, fallback));
  };
  if (either("partial_rotary_factor", 1) != 1) {
    refuse("config.json: partial_rotary_factor is not supported");
  }

  // In fp32, as transformers computes them: far positions magnify the last bit.
  const double theta = either("rope_theta", 10'000);
  Rope rope;
  for (std::int64_t i = 0; i < head_dim; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(head_dim);
    rope.frequencies.push_back(1 / std::pow(static_cast<float>(theta), exponent));
  }

  const std::string key = "original_max_position_embeddings";
  const double original_context = config.get(key, options.get(key, static_cast<double>(context)));
  const auto type = options.get("rope_type", options.get<std::string>("type", "default"));
  if (type == "linear") {
    for (float& frequency : rope.frequencies) frequency /= options.require<float>("factor");
  } else if (type == "llama3") {
    apply_llama3(rope, options, original_context);
  } else if (type == "yarn") {
    apply_yarn(rope, options, theta, original_context, static_cast<double>(context));
  } else if (type != "default") {
    refuse("config.json: rope_type '{}' is not supported; Hone knows default, linear, llama3, yarn",
           type);
  }
  rope.theta = theta;
  rope.scaling = parameters;
  rope.scaling.update({{"rope_type", type}, {key, original_context}});
  return rope;
}

}  // namespace hone::arch
