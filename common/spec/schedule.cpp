#include "common/spec/schedule.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

#include "common/base/json.h"
#include "common/spec/resolve.h"

namespace hone::spec {
namespace {

// From the count of earlier updates to a share of the peak rate.
using Factor = std::function<double(double)>;

struct Span {
  double warmup;
  double total;
  double peak;

  double progress(double step) const { return (step - warmup) / std::max(1.0, total - warmup); }

  Factor after_warmup(const Factor& rest) const {
    return [end = warmup, rest](double step) {
      return step < end ? step / end : std::max(0.0, rest(step));
    };
  }
};

double wave(double progress, double cycles) {
  return 0.5 * (1 + std::cos(std::numbers::pi * cycles * 2 * progress));
}

double above(double floor, double factor) { return factor * (1 - floor) + floor; }

double read_floor(const Span& span, Fields& options) {
  const auto rate = options.find<double>("min_lr");
  const auto share = options.find<double>("min_lr_rate");
  if (rate.has_value() == share.has_value()) {
    refuse("{}: set one of min_lr and min_lr_rate", options.source());
  }
  return rate ? *rate / span.peak : share.value_or(0);
}

std::string read_choice(Fields& options, const std::string& key, const std::string& fallback,
                        const std::vector<std::string>& choices) {
  std::string value = options.get(key, fallback);
  if (std::ranges::count(choices, value) == 0) {
    refuse("{}: {} must be one of {}", options.source(), key, fmt::join(choices, ", "));
  }
  return value;
}

Factor constant(const Span& /*span*/, Fields& /*options*/) {
  return [](double) { return 1.0; };
}

Factor constant_with_warmup(const Span& span, Fields& options) {
  return span.after_warmup(constant(span, options));
}

Factor linear(const Span& span, Fields& /*options*/) {
  return span.after_warmup(
      [=](double step) { return (span.total - step) / std::max(1.0, span.total - span.warmup); });
}

Factor cosine(const Span& span, Fields& options) {
  const double cycles = options.get("num_cycles", 0.5);
  return span.after_warmup([=](double step) { return wave(span.progress(step), cycles); });
}

Factor cosine_with_restarts(const Span& span, Fields& options) {
  const double cycles = options.get("num_cycles", 1.0);
  return span.after_warmup([=](double step) {
    const double progress = span.progress(step);
    return progress >= 1 ? 0 : wave(std::fmod(cycles * progress, 1), 0.5);
  });
}

Factor cosine_with_min_lr(const Span& span, Fields& options) {
  const double cycles = options.get("num_cycles", 0.5);
  const double floor = read_floor(span, options);
  return span.after_warmup(
      [=](double step) { return above(floor, wave(span.progress(step), cycles)); });
}

// Unlike the others, it counts the present update as done.
Factor cosine_warmup_with_min_lr(const Span& span, Fields& options) {
  const double cycles = options.get("num_cycles", 0.5);
  const double floor = read_floor(span, options);
  const auto start = options.find<double>("warmup_lr_rate");
  return [=](double step) {
    if (step >= span.warmup) return above(floor, wave(span.progress(step + 1), cycles));
    return start ? above(*start, step / std::max(1.0, span.warmup - 1)) : (step + 1) / span.warmup;
  };
}

Factor polynomial(const Span& span, Fields& options) {
  const double end = options.get("lr_end", 1e-7);
  const double power = options.get("power", 1.0);
  if (end >= span.peak) refuse("{}: lr_end must be under learning_rate", options.source());
  return span.after_warmup([=](double step) {
    return above(end / span.peak, std::pow(std::max(0.0, 1 - span.progress(step)), power));
  });
}

Factor inverse_sqrt(const Span& span, Fields& options) {
  const double timescale = options.get("timescale", span.warmup > 0 ? span.warmup : 10'000.0);
  if (timescale <= 0) refuse("{}: timescale must be positive", options.source());
  return span.after_warmup(
      [=](double step) { return 1 / std::sqrt((step - span.warmup + timescale) / timescale); });
}

Factor warmup_stable_decay(const Span& span, Fields& options) {
  const std::vector<std::string> shapes = {"linear", "cosine", "1-sqrt"};
  const std::string rise = read_choice(options, "warmup_type", "linear", shapes);
  const std::string fall = read_choice(options, "decay_type", "cosine", shapes);
  const auto decay = options.require<double>("num_decay_steps");
  const double stable = options.get("num_stable_steps", span.total - span.warmup - decay);
  const double floor = options.get("min_lr_ratio", 0.0);
  const double cycles = options.get("num_cycles", 0.5);
  const auto falling = [](const std::string& shape, double progress, double turns) {
    if (shape == "cosine") return wave(progress, turns);
    return 1 - (shape == "linear" ? progress : std::sqrt(progress));
  };
  return [=](double step) {
    if (step < span.warmup) return above(floor, falling(rise, 1 - step / span.warmup, 0.5));
    const double into_decay = step - span.warmup - stable;
    if (into_decay < 0) return 1.0;
    return into_decay < decay ? above(floor, falling(fall, into_decay / decay, cycles)) : floor;
  };
}

PlateauRule read_plateau(Fields& options) {
  const PlateauRule rule{
      .maximise = read_choice(options, "mode", "min", {"min", "max"}) == "max",
      .relative = read_choice(options, "threshold_mode", "rel", {"rel", "abs"}) == "rel",
      .factor = options.get("factor", 0.1),
      .threshold = options.get("threshold", 1e-4),
      .min_rate = options.get("min_lr", 0.0),
      .min_change = options.get("eps", 1e-8),
      .patience = options.get<std::int64_t>("patience", 10),
      .cooldown = options.get<std::int64_t>("cooldown", 0)};
  if (rule.factor >= 1) refuse("{}: factor must be under 1", options.source());
  return rule;
}

}  // namespace

void PlateauRule::observe(double metric, State& state) const {
  const double margin = relative ? threshold * state.best.value_or(0) : threshold;
  if (!state.best || (maximise ? metric > *state.best + margin : metric < *state.best - margin)) {
    state.best = metric;
    state.bad_evaluations = 0;
  } else {
    ++state.bad_evaluations;
  }
  if (state.cooldown_left > 0) {
    --state.cooldown_left;
    state.bad_evaluations = 0;
  }
  if (state.bad_evaluations <= patience) return;
  const double lowered = std::max(state.rate * factor, min_rate);
  if (state.rate - lowered > min_change) state.rate = lowered;
  state.cooldown_left = cooldown;
  state.bad_evaluations = 0;
}

Schedule::Schedule(const v1::JobSpec& spec, std::int64_t total_steps)
    : peak_(spec.learning_rate()) {
  static const std::map<std::string, Factor (*)(const Span&, Fields&)> kSchedules = {
      {"linear", linear},
      {"cosine", cosine},
      {"cosine_with_restarts", cosine_with_restarts},
      {"polynomial", polynomial},
      {"constant", constant},
      {"constant_with_warmup", constant_with_warmup},
      {"inverse_sqrt", inverse_sqrt},
      {"cosine_with_min_lr", cosine_with_min_lr},
      {"cosine_warmup_with_min_lr", cosine_warmup_with_min_lr},
      {"warmup_stable_decay", warmup_stable_decay},
      {"reduce_lr_on_plateau", constant}};

  const std::string& type = spec.lr_scheduler_type();
  const std::string source = "lr_scheduler_kwargs of " + type;
  Fields options(spec.has_lr_scheduler_kwargs() ? parse_object(spec.lr_scheduler_kwargs(), source)
                                                : Json::object(),
                 source);
  const Span span{static_cast<double>(steps_of(spec.warmup_steps(), total_steps)),
                  static_cast<double>(total_steps), peak_};
  factor_ = kSchedules.at(type)(span, options);
  warms_up_ = kSchedules.at(type) != constant;
  if (type == "reduce_lr_on_plateau") plateau_ = read_plateau(options);
  options.refuse_unread();
}

double Schedule::rate(std::int64_t updates) const {
  return peak_ * factor_(static_cast<double>(updates));
}

}  // namespace hone::spec
