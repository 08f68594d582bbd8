#include "data/rows/labels.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "common/base/pattern.h"
#include "common/base/text.h"
#include "data/rows/row_form.h"

namespace hone::data {
namespace {

// Above it, a column holds texts or measurements, and not classes.
constexpr std::size_t kMostClasses = 10'000;

std::optional<double> number_in(const std::string& text) {
  double number = 0;
  if (!absl::SimpleAtod(text, &number) || !std::isfinite(static_cast<float>(number)))
    return std::nullopt;
  return number;
}

// As spreadsheets write a fraction in much of the world.
std::optional<double> measurement_in(const std::string& text) {
  return number_in(absl::StrReplaceAll(text, {{",", "."}}));
}

std::string key_of(const std::string& name) {
  const std::optional<double> number = number_in(name);
  return number ? fmt::to_string(*number + 0.0) : plain_name(name);
}

std::string name_in(const Json& value, const std::string& field) {
  if (value.is_structured() || value.is_null())
    refuse("{} must be a name, a number or a list of those", field);
  std::string name(stripped(value.is_string() ? value.get<std::string>() : value.dump()));
  if (name.empty()) refuse("its {} is empty", field);
  return name;
}

std::string commonest(const std::map<std::string, std::int64_t>& spellings) {
  return std::ranges::max_element(spellings, {}, [](const auto& entry) { return entry.second; })
      ->first;
}

}  // namespace

double read_measurement(const Json& value, const std::string& field) {
  static const Pattern kThousands(R"([-+]?[1-9]\d{0,2},\d{3})", "a number");
  const std::string text(stripped(value.is_string() ? value.get<std::string>() : value.dump()));
  if (kThousands.matches(text))
    refuse("{} is {}, where the comma could mark thousands or a fraction; write it with no comma",
           field, text);
  const std::optional<double> number = measurement_in(text);
  if (!number) refuse("{} must be one number, got {:.40}", field, value.dump());
  return *number;
}

Label read_label(const Json& value, const std::string& field, const v1::JobSpec& spec) {
  const Json typed = unquoted(value);
  Label label{.is_list = typed.is_array()};
  for (const Json& one : label.is_list ? typed : Json::array({typed}))
    label.names.push_back(name_in(one, field));
  if (!label.is_list && label.names.front().starts_with("['"))
    refuse("{} holds a list in Python's single quotes; write it as JSON, with double quotes",
           field);
  static const Pattern kList(R"(\[.+[ ,].+\])", "a label");
  if (!label.is_list && label.names.front().size() < 1000 && kList.matches(label.names.front()))
    refuse("{} holds a list that is not JSON; write it as [0, 1, 1] or [\"a\", \"b\"]", field);
  if (spec.do_regression()) read_measurement(value, field);
  return label;
}

void Classes::see(const Label& label) {
  has_lists_ |= label.is_list;
  if (!marks_) marks_ = label.names.size();
  may_be_marks_ &= label.is_list && label.names.size() == marks_ && marks_ > 1;
  for (const std::string& name : label.names) {
    may_be_marks_ &= truth_of(name).has_value();
    const std::optional<double> number = measurement_in(name);
    if (!number && !a_word_) a_word_ = name;
    const bool has_comma = number && !number_in(name);
    if (has_comma || (number && *number != std::trunc(*number) && !a_fraction_)) a_fraction_ = name;
    if (spellings_.size() <= kMostClasses) ++spellings_[key_of(name)][name];
  }
}

void Classes::check_numbers(const v1::JobSpec& spec) {
  if (!a_fraction_ || spec.has_do_regression()) return;
  if (has_lists_)
    refuse(
        "a list of labels names classes, and one has {}; if that is a class, set do_regression to "
        "false",
        *a_fraction_);
  if (a_word_ || !number_in(*a_fraction_)) {
    refuse(
        "the labels could be classes or numbers, as {} '{:.40}'{}; set do_regression to true or "
        "false",
        a_word_ ? "there are" : "there is", *a_fraction_,
        a_word_ ? fmt::format(" and '{:.40}'", *a_word_) : "");
  }
}

void Classes::check_names(const v1::JobSpec& spec) const {
  const auto is_seen = [&](absl::string_view name) {
    return spellings_.contains(key_of(std::string(name)));
  };
  if (is_seen("-1") && is_seen("0") && is_seen("1") && !is_seen("-2") && !spec.has_do_regression())
    refuse(
        "some rows have the label -1, which often means that they have none; remove those rows, or "
        "if it is a class, set do_regression to false");
  for (const auto& spellings : spellings_ | std::views::values) {
    const std::string name = spellings.empty() ? "" : commonest(spellings);
    const std::vector<absl::string_view> parts = absl::StrSplit(name, absl::ByAnyChar(",;|"));
    if (parts.size() > 1 && !measurement_in(name) && std::ranges::all_of(parts, is_seen))
      refuse(
          "the label '{:.40}' joins other labels; write several as a JSON list, such as [\"a\", "
          "\"b\"]",
          name);
  }
}

bool Classes::take_over(const std::vector<std::string>& names) {
  std::map<std::string, std::size_t> by_name;
  std::map<std::string, std::size_t> by_number;
  for (std::size_t number = 0; number < names.size(); ++number) {
    by_name.emplace(key_of(names[number]), number);
    by_number.emplace(std::to_string(number), number);
  }
  for (const auto* numbers : {&by_name, &by_number}) {
    if (!std::ranges::all_of(spellings_,
                             [&](const auto& seen) { return numbers->contains(seen.first); }))
      continue;
    names_ = names;
    numbers_ = *numbers;
    return true;
  }
  return false;
}

void Classes::number_classes() {
  std::vector<std::string> keys;
  std::ranges::copy(spellings_ | std::views::keys, std::back_inserter(keys));
  std::ranges::stable_sort(
      keys, {}, [](const std::string& key) { return number_in(key).value_or(INFINITY); });
  for (const std::string& key : keys) {
    numbers_[key] = names_.size();
    names_.push_back(may_be_marks_ ? key : commonest(spellings_.at(key)));
  }
}

std::vector<std::string> Classes::settle(const v1::JobSpec& spec, const arch::ScoreHead& head) {
  // Without a good row, the job is refused for that.
  if (!marks_) return {};
  check_numbers(spec);
  const bool continues_regression =
      head.is_in_files && head.problem == Problem::kRegression && !a_word_ && !has_lists_;
  std::vector<std::string> notices;
  if (spec.has_do_regression() ? spec.do_regression() : a_fraction_ || continues_regression) {
    problem_ = Problem::kRegression;
    names_ = {"LABEL_0"};
  } else {
    notices = settle_classes(spec, head);
  }
  if (head.is_in_files && names_ != head.labels && names_.size() + head.labels.size() > 2) {
    notices.push_back(
        head.suits(names_)
            ? fmt::format("the model's classes have no names, and are taken to be {:.200}",
                          fmt::to_string(fmt::join(names_, ", ")))
            : fmt::format("the model's head is for {:.200}, and the rows have other labels, so a "
                          "new one takes its place",
                          fmt::to_string(fmt::join(head.labels, ", "))));
  }
  if (spec.label_smoothing_factor() > 0 && problem_ != Problem::kSingleLabel)
    notices.emplace_back("label_smoothing_factor has no effect: it is for one class a text");
  return notices;
}

std::vector<std::string> Classes::settle_classes(const v1::JobSpec& spec,
                                                 const arch::ScoreHead& head) {
  if (spellings_.size() > kMostClasses)
    refuse("there are over {} different labels; if they are numbers to predict, set do_regression",
           kMostClasses);
  problem_ = has_lists_ ? Problem::kMultiLabel : Problem::kSingleLabel;
  if (may_be_marks_) {
    spellings_.clear();
    for (std::size_t number = 0; number < marks_; ++number) spellings_[std::to_string(number)];
  }
  if (!head.is_in_files || head.problem == Problem::kRegression || !take_over(head.labels)) {
    check_names(spec);
    number_classes();
  }
  if (names_.size() == 1 && !has_lists_)
    refuse("every row has the label '{:.40}', so there is nothing to tell apart", names_.front());
  if (names_.empty() && has_lists_) refuse("no row has a label in its list");

  std::vector<std::string> notices;
  for (const auto& [key, spellings] : spellings_) {
    if (spellings.size() < 2) continue;
    notices.push_back(
        fmt::format("the labels {} are taken as one class, {:?}",
                    fmt::format("{:?}", fmt::join(spellings | std::views::keys, " and ")),
                    names_[numbers_.at(key)]));
  }
  return notices;
}

std::vector<float> Classes::values_of(const Label& label) const {
  if (problem_ == Problem::kRegression)
    return {static_cast<float>(*measurement_in(label.names.front()))};
  std::vector<float> values;
  for (std::size_t at = 0; at < label.names.size(); ++at) {
    if (!may_be_marks_) values.push_back(static_cast<float>(numbers_.at(key_of(label.names[at]))));
    if (may_be_marks_ && *truth_of(label.names[at])) values.push_back(static_cast<float>(at));
  }
  return values;
}

}  // namespace hone::data
