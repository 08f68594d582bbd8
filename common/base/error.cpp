#include "common/base/error.h"

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "common/base/text.h"

namespace hone {

Code code_of_errno(int number) {
  if (number == ENOENT || number == ENOTDIR) return Code::kNotFound;
  if (number == ENOSPC || number == EDQUOT || number == EFBIG) return Code::kResourceExhausted;
  return Code::kInternal;
}

void fail_with_errno(const std::string& action) {
  const int number = errno;
  fail(code_of_errno(number), "{}: {}", action, std::generic_category().message(number));
}

Error to_error(const std::exception& exception) {
  constexpr std::size_t kLongest = 7000;
  Code code = Code::kInternal;
  if (const auto* error = dynamic_cast<const Error*>(&exception)) code = error->code();
  if (const auto* error = dynamic_cast<const std::filesystem::filesystem_error*>(&exception)) {
    code = code_of_errno(error->code().value());
  }
  std::string text = exception.what();
  if (text.size() > kLongest) text.replace(kLongest, std::string::npos, "...");
  return {code, as_valid_utf8(text)};
}

void Problems::refuse_if_any(const std::string& advice) const {
  if (count_ == 0) return;
  const std::string closing = advice.empty() ? "" : "\n" + advice;
  if (count_ == 1) refuse("{}{}", shown_.front(), closing);
  const std::string rest =
      count_ > kMostShown ? fmt::format("\n  and {} more", count_ - kMostShown) : "";
  refuse("{} problems:\n  {}{}{}", count_, fmt::join(shown_, "\n  "), rest, closing);
}

}  // namespace hone
