#pragma once

#include <gmock/gmock.h>

#include "common/base/error.h"

namespace hone {

// Matches a function that throws an Error with this code, and these words in its message.
inline auto Throws(Code code, const std::string& words = "") {
  return testing::Throws<Error>(
      testing::AllOf(testing::Property(&Error::code, code),
                     testing::Property(&Error::what, testing::HasSubstr(words))));
}

inline auto Refuses(const std::string& words) { return Throws(Code::kInvalidArgument, words); }

}  // namespace hone
