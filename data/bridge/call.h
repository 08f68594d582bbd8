// C++ manners for bridge.h.
#pragma once

#include <string>
#include <string_view>

#include "common/base/error.h"
#include "data/bridge/bridge.h"

namespace hone::data {

inline HoneSlice slice(std::string_view bytes) { return {bytes.data(), bytes.size()}; }

// Receives the result of one call.
class Reply {
 public:
  // `what` opens the error's message.
  explicit Reply(std::string_view what) : what_(what) {}
  Reply(const Reply&) = delete;
  Reply& operator=(const Reply&) = delete;
  ~Reply() { hone_buffer_free(&buffer_); }

  HoneBuffer* out() { return &buffer_; }
  std::string_view bytes() const { return {buffer_.data, buffer_.size}; }

  // Passes on what the call returned, unless that says it failed.
  template <class Result>
  Result check(Result result) const {
    if (!result) refuse("{}: {}", what_, bytes());
    return result;
  }

 private:
  std::string_view what_;
  HoneBuffer buffer_{};
};

}  // namespace hone::data
