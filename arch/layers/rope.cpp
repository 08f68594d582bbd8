#include "arch/layers/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace hone::arch {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// The positions that a pair takes to turn by one radian. It is in fp32, as transformers computes
// it, since far positions magnify the last bit.
float wavelength(double theta, std::int64_t pair, std::int64_t width) {
  return std::pow(static_cast<float>(theta),
                  static_cast<float>(2 * pair) / static_cast<float>(width));
}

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

// Each pair has a divisor of its own, from one list for short sequences and another for long ones.
void apply_longrope(Rope& rope, Fields& options, double context) {
  const auto divided = [&](const std::string& key) {
    const auto factors = options.require<std::vector<float>>(key);
    if (factors.size() != rope.frequencies.size() || std::ranges::min(factors) <= 0)
      refuse("config.json: {} must have {} positive numbers", key, rope.frequencies.size());
    std::vector<float> frequencies;
    frequencies.reserve(factors.size());
    for (std::int64_t pair = 0; const float factor : factors)
      frequencies.push_back(1 / (factor * wavelength(rope.theta, pair++, rope.rotated_width())));
    return frequencies;
  };
  rope.long_frequencies = divided("long_factor");
  rope.frequencies = divided("short_factor");
  const double factor = options.get("factor", context / rope.original_context);
  rope.amplitude = options.get(
      "attention_factor",
      factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(rope.original_context)));
}

}  // namespace

Rope read_rope(Fields& config, std::int64_t head_dim, std::int64_t context,
               const RopeDialect& dialect) {
  Json parameters = config.get("rope_scaling", Json::object());
  if (parameters.empty()) parameters = config.get("rope_parameters", dialect.parameters);
  if (!parameters.is_object())
    refuse("config.json: rope_scaling and rope_parameters must be objects");
  Fields options(parameters, "config.json: rope");
  const auto either = [&](const std::string& key, double fallback) {
    return options.get(key, config.get(key, fallback));
  };
  auto type = options.get("rope_type", options.get<std::string>("type", "default"));
  if (dialect.type_aliases.contains(type)) type = dialect.type_aliases.at(type);
  const double share =
      std::clamp(either("partial_rotary_factor", dialect.partial_factor.value_or(1)), 0., 2.);
  // Its pairs span the whole head, and those past the share do not turn.
  const bool is_proportional = type == "proportional";
  if (share != 1 && !dialect.partial_factor && !is_proportional)
    refuse("config.json: partial_rotary_factor is not supported for this family");
  const auto width = is_proportional ? head_dim : static_cast<std::int64_t>(share * head_dim);
  if (width < 2 || width > head_dim || width % 2 != 0)
    refuse("config.json: partial_rotary_factor must leave an even part of a head");

  const std::string key = "original_max_position_embeddings";
  Rope rope{.original_context = config.get(key, dialect.original_context.value_or(options.get(
                                                    key, static_cast<double>(context)))),
            .theta = either("rope_theta", dialect.theta)};
  for (std::int64_t pair = 0; pair < width / 2; ++pair)
    rope.frequencies.push_back(1 / wavelength(rope.theta, pair, width));

  if (is_proportional) {
    const auto turning = static_cast<std::int64_t>(share * head_dim / 2);
    for (std::int64_t pair = 0; float& frequency : rope.frequencies)
      frequency = pair++ < turning ? frequency / options.get("factor", 1.0F) : 0;
  } else if (type == "linear") {
    for (float& frequency : rope.frequencies) frequency /= options.require<float>("factor");
  } else if (type == "llama3") {
    apply_llama3(rope, options, rope.original_context);
  } else if (type == "yarn") {
    apply_yarn(rope, options, rope.theta, rope.original_context, static_cast<double>(context));
  } else if (type == "longrope") {
    apply_longrope(rope, options, static_cast<double>(context));
  } else if (type != "default") {
    refuse(
        "config.json: rope_type '{}' is not supported; Hone knows default, linear, llama3, "
        "longrope, proportional, yarn",
        type);
  }
  rope.scaling = parameters;
  rope.scaling.update({{"rope_type", type}, {key, rope.original_context}});
  return rope;
}

Rope read_axial_rope(Fields& config, std::int64_t head_dim, double usual_theta) {
  Fields options(config.get("rope_parameters", Json::object()), config.source() + ": rope");
  const auto type = options.get<std::string>("rope_type", "axial");
  if ((type != "axial" && type != "default") || head_dim % 4 != 0)
    refuse("{}: a tower's RoPE must be axial, on heads that 4 divides", config.source());
  Rope rope{.theta = options.get("rope_theta", config.get("rope_theta", usual_theta))};
  for (std::int64_t axis = 0; axis < 2; ++axis) {
    for (std::int64_t pair = 0; pair < head_dim / 4; ++pair) {
      rope.frequencies.push_back(1 / wavelength(rope.theta, pair, head_dim / 2));
      rope.axes.push_back(axis);
    }
  }
  return rope;
}

Rope read_rope_of_layers(Fields& config, const std::string& layer_type, std::int64_t head_dim,
                         std::int64_t context, RopeDialect dialect) {
  const Json all = config.get("rope_parameters", Json::object());
  if (!all.is_object() || all.contains("rope_type") || all.contains("rope_theta"))
    refuse("config.json: rope_parameters must have an entry for each of the layer_types");
  Json own = Fields(all, "config.json: rope_parameters").get(layer_type, dialect.parameters);
  if (layer_type == "full_attention") {
    const Json scaling = config.get("rope_scaling", Json::object());
    if (!own.is_object() || !scaling.is_object())
      refuse("config.json: rope_scaling and rope_parameters must be objects");
    own.update(scaling);
    dialect.theta = config.get("rope_theta", dialect.theta);
  }
  Fields alone({{"rope_parameters", own}}, config.source());
  return read_rope(alone, head_dim, context, dialect);
}

}  // namespace hone::arch
