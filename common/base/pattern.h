#pragma once

#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace hone {

// A user's regular expression, in Perl's and Python's syntax, whose matching takes bounded time and
// memory. Safe to share between threads.
class Pattern {
 public:
  // Refuses text that is no regular expression. `key` opens the messages.
  Pattern(const std::string& text, std::string_view key);

  // Whether all of `subject` matches. Refuses a pattern that takes too many steps to decide.
  bool matches(std::string_view subject) const;

 private:
  std::string description_;
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace hone
