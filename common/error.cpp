#include "common/error.h"

#include <cerrno>
#include <system_error>

#include "common/json.h"

namespace hone {

void fail_with_errno(const std::string& action) {
  const int number = errno;
  Code code = Code::kInternal;
  if (number == ENOENT || number == ENOTDIR) code = Code::kNotFound;
  if (number == EACCES || number == EROFS) code = Code::kPermissionDenied;
  if (number == ENOSPC || number == EDQUOT) code = Code::kResourceExhausted;
  fail(code, "{}: {}", action, std::generic_category().message(number));
}

Error to_error(const std::exception& exception) {
  const auto* error = dynamic_cast<const Error*>(&exception);
  const std::string quoted =
      Json(exception.what()).dump(-1, ' ', false, Json::error_handler_t::replace);
  return {error ? error->code() : Code::kInternal, Json::parse(quoted).get<std::string>()};
}

void Problems::refuse_if_any() const {
  if (count_ == 0) return;
  if (count_ == 1) refuse("{}", shown_.front());
  const std::string rest =
      count_ > kMostShown ? fmt::format("\n  and {} more", count_ - kMostShown) : "";
  refuse("{} problems:\n  {}{}", count_, fmt::join(shown_, "\n  "), rest);
}

}  // namespace hone
