#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace hone {

// A user's regular expression, in Perl's and Python's syntax, whose matching takes bounded time and
// memory. Safe to share between threads.
class Pattern {
 public:
  // Refuses text that is no regular expression. `key` opens the messages.
  enum class Reach { kWhole, kAnywhere };
  Pattern(const std::string& text, std::string_view key, Reach reach = Reach::kWhole);

  // What its first group matches, or without one all of it. Refuses a pattern that takes too many
  // steps to decide.
  std::optional<std::string_view> find(std::string_view subject) const;
  bool matches(std::string_view subject) const { return find(subject).has_value(); }

 private:
  std::string description_;
  Reach reach_;
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace hone
