#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace hone {

// The numbers are gRPC's, so an error keeps its code across a call.
enum class Code {
  kCancelled = 1,
  kInvalidArgument = 3,
  kNotFound = 5,
  kAlreadyExists = 6,
  kPermissionDenied = 7,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kAborted = 10,
  kInternal = 13,
  kUnavailable = 14,
  kDataLoss = 15,
  kUnauthenticated = 16,
};

// The one exception that Hone throws. Its message is written for the user.
class Error : public std::runtime_error {
 public:
  Error(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  Code code() const { return code_; }

 private:
  Code code_;
};

template <class... Args>
[[noreturn]] void fail(Code code, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

// Fails because of what the user gave.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  fail(Code::kInvalidArgument, format, std::forward<Args>(args)...);
}

// A disk that refuses is the machine's fault, and so Code::kInternal.
Code code_of_errno(int number);
// Fails with the text of `errno` after the message.
[[noreturn]] void fail_with_errno(const std::string& action);

// Any exception as an Error whose message is valid UTF-8, as protobuf demands, and short enough for
// the status of a gRPC call.
Error to_error(const std::exception& exception);

// Collects what is wrong with an input, so that the user sees all of it at once.
class Problems {
 public:
  static constexpr std::size_t kMostShown = 20;

  template <class... Args>
  void add(fmt::format_string<Args...> format, Args&&... args) {
    if (++count_ <= kMostShown) shown_.push_back(fmt::format(format, std::forward<Args>(args)...));
  }

  // Runs `check`, and adds the Error that it throws, if any.
  template <class Check>
  void collect(Check&& check) {
    try {
      std::forward<Check>(check)();
    } catch (const Error& error) {
      add("{}", error.what());
    }
  }

  std::size_t count() const { return count_; }
  // `advice` closes the message, on a line of its own.
  void refuse_if_any(const std::string& advice = "") const;

 private:
  std::size_t count_ = 0;
  std::vector<std::string> shown_;
};

}  // namespace hone
