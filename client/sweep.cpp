#include "client/sweep.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "common/base/text.h"
#include "common/spec/keys.h"
#include "common/spec/parse.h"

namespace hone::client {
namespace {

// A list needs no quotes around its items.
Json value_of_axis(const std::string& text) {
  if (Json::accept(text)) return parse_json(text, "--over");
  if (text.starts_with('[') && text.ends_with(']'))
    return spec::split_list(text.substr(1, text.size() - 2), ", ");
  return text;
}

}  // namespace

std::vector<Json> combinations_of(const std::vector<std::string>& axes) {
  std::vector<Json> grid = {Json::object()};
  std::set<std::string> keys;
  for (const std::string& axis : axes) {
    const std::size_t sign = checked_utf8(axis, "--over").find('=');
    const std::vector<std::string> values = spec::split_list(axis.substr(sign + 1), ",");
    if (sign == std::string::npos || values.empty())
      refuse("--over takes KEY=A,B, such as learning_rate=1e-4,3e-4; got '{}'", axis);
    std::string key = plain_name(axis.substr(0, sign));
    std::ranges::replace(key, '-', '_');
    if (const spec::Field* field = spec::find_field(key)) key = field->name();
    if (key == "hub_token")
      refuse("--over cannot vary hub_token, as the runs' names would show it");
    if (!keys.insert(key).second) refuse("--over names {} twice; give all its values at once", key);
    if (std::set(values.begin(), values.end()).size() < values.size())
      refuse("--over gives a value of {} twice", key);
    if (grid.size() * values.size() > kMostRuns) refuse("a sweep may have {} runs", kMostRuns);
    std::vector<Json> wider;
    for (const Json& settings : grid) {
      for (const std::string& value : values)
        wider.emplace_back(settings)[key] = value_of_axis(value);
    }
    grid = std::move(wider);
  }
  return grid;
}

void Standing::add(const v1::WatchJobResponse& news) {
  job_ = news.job();
  const std::string name = metric();
  for (const v1::Event& event : news.events()) {
    const v1::Event::Evaluation& evaluation = event.evaluation();
    if (evaluation.step() > 0 && evaluation.metrics().contains(name))
      costs_[static_cast<double>(evaluation.step()) /
             static_cast<double>(job_.summary().total_steps())] =
          cost(evaluation.metrics().at(name));
  }
}

std::string Standing::metric() const {
  return job_.summary().best_metric().empty() ? "loss" : job_.summary().best_metric();
}

double Standing::value() const {
  return job_.metrics().contains(metric()) ? job_.metrics().at(metric()) : NAN;
}

double Standing::cost(double value) const {
  if (std::isnan(value)) return INFINITY;
  return metric() != "loss" && job_.spec().greater_is_better() ? -value : value;
}

bool Standing::is_ahead_of(const Standing& other) const {
  const auto rank = [](const Standing& run) {
    return std::pair(run.job_.state() != v1::Job::SUCCEEDED, run.cost(run.value()));
  };
  return rank(*this) < rank(other);
}

double Standing::best_cost_until(double progress) const {
  double best = INFINITY;
  for (const auto& [at, found] : costs_) best = at <= progress ? std::min(best, found) : best;
  return best;
}

bool Standing::has_fallen_behind(const std::vector<Standing>& all) const {
  const double progress = costs_.empty() ? 0 : costs_.rbegin()->first;
  if (progress < 0.25 || progress >= 1 || job_.state() != v1::Job::RUNNING) return false;
  std::vector<double> others;
  for (const Standing& run : all) {
    if (&run != this && !run.costs_.empty() && run.costs_.begin()->first <= progress &&
        run.costs_.rbegin()->first >= progress)
      others.push_back(run.best_cost_until(progress));
  }
  if (others.size() < 2) return false;
  std::ranges::sort(others);
  return best_cost_until(progress) >
         (others[(others.size() - 1) / 2] + others[others.size() / 2]) / 2;
}

}  // namespace hone::client
