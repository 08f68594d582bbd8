#include "arch/families/config_fields.h"

#include <map>

namespace hone::arch {

std::int64_t read_size(Fields& fields, const std::string& key, std::int64_t fallback,
                       std::int64_t most) {
  const std::int64_t size = fields.get(key, fallback);
  if (size < 1 || size > most) refuse("config.json: {} cannot be {}", key, size);
  return size;
}

double read_dropout(Fields& fields, const std::string& key, double fallback) {
  const double probability = fields.get(key, fallback);
  if (probability < 0 || probability >= 1) refuse("config.json: {} cannot be {}", key, probability);
  return probability;
}

std::int32_t read_token(Fields& fields, const std::string& key, std::int64_t fallback,
                        std::int64_t vocab_size) {
  const std::int64_t token = fields.get(key, fallback);
  if (token < 0 || token >= vocab_size) refuse("config.json: {} cannot be {}", key, token);
  return static_cast<std::int32_t>(token);
}

double read_factor(Fields& fields, const std::string& key, double fallback) {
  const double factor = fields.get(key, fallback);
  if (factor <= 0) refuse("config.json: {} cannot be {}", key, factor);
  return factor;
}

double read_soft_cap(Fields& fields, const std::string& key, double fallback) {
  if (fields.find<double>(key)) return read_factor(fields, key, fallback);
  return fields.mentions(key) ? 0 : fallback;
}

void refuse_unless(Fields& fields, const std::string& key, const Json& usual) {
  if (const Json given = fields.get(key, usual); given != usual)
    refuse("config.json: {}: {} is not supported; Hone has only {}", key, given.dump(),
           usual.dump());
}

Activation read_activation(Fields& fields, const std::string& key, const std::string& fallback) {
  return activation_named(fields.get(key, fallback), key);
}

Activation activation_named(const std::string& name, const std::string& key) {
  static const std::map<std::string, Activation> kActivations = {
      {"silu", Activation::kSilu},
      {"swish", Activation::kSilu},
      {"gelu", Activation::kGelu},
      {"gelu_new", Activation::kGeluTanh},
      {"gelu_fast", Activation::kGeluTanh},
      {"gelu_pytorch_tanh", Activation::kGeluTanh},
      {"quick_gelu", Activation::kQuickGelu},
      {"relu", Activation::kRelu}};
  if (!kActivations.contains(name)) refuse("config.json: {} '{}' is not supported", key, name);
  return kActivations.at(name);
}

}  // namespace hone::arch
