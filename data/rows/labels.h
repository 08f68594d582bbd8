// The labels of a classifier's rows, and the classes that they add up to.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "arch/layers/score_head.h"
#include "hone/v1/job_spec.pb.h"

namespace hone::data {

// As a row has it, without spaces around each name.
struct Label {
  std::vector<std::string> names;
  bool is_list = false;
};

// A number, perhaps with a decimal comma. Refuses one whose comma could also mark thousands.
double read_measurement(const Json& value, const std::string& field);

// Refuses a label that is empty, or under `do_regression` no number.
Label read_label(const Json& value, const std::string& field, const v1::JobSpec& spec);

// It is shown every label, then settled, and then asked for each label's values.
class Classes {
 public:
  using Problem = arch::ScoreHead::Problem;

  void see(const Label& label);
  // It keeps the classes of a head that has been trained if the labels are among those. Refuses
  // labels that no one head could give, and returns notices.
  std::vector<std::string> settle(const v1::JobSpec& spec, const arch::ScoreHead& head);

  Problem problem() const { return problem_; }
  // In the head's order.
  const std::vector<std::string>& names() const { return names_; }
  // The number to predict, or the numbers of the label's classes.
  std::vector<float> values_of(const Label& label) const;

 private:
  void check_numbers(const v1::JobSpec& spec);
  std::vector<std::string> settle_classes(const v1::JobSpec& spec, const arch::ScoreHead& head);
  void check_names(const v1::JobSpec& spec) const;
  bool take_over(const std::vector<std::string>& names);
  void number_classes();

  // How often each spelling was seen, by a key that ignores case and how a number is written.
  std::map<std::string, std::map<std::string, std::int64_t>> spellings_;
  std::optional<std::string> a_fraction_;
  std::optional<std::string> a_word_;
  bool has_lists_ = false;
  // While every label is a list of so many zeros and ones, they mark their classes by position.
  std::optional<std::size_t> marks_;
  bool may_be_marks_ = true;

  Problem problem_ = Problem::kSingleLabel;
  std::vector<std::string> names_;
  std::map<std::string, std::size_t> numbers_;
};

}  // namespace hone::data
