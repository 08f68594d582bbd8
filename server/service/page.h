#pragma once

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <google/protobuf/repeated_field.h>

#include <functional>
#include <string>
#include <vector>

#include "common/base/error.h"

namespace hone::server {

// One page of a listing. Its token holds the key of the last item before it.
class Page {
 public:
  template <class Request>
  explicit Page(const Request& request)
      : size_(request.page_size() == 0 ? 100 : std::min(request.page_size(), 1000)) {
    if (size_ < 0) refuse("page_size cannot be negative");
    if (!absl::WebSafeBase64Unescape(request.page_token(), &after_)) refuse_token();
  }

  const std::string& after() const { return after_; }
  std::int64_t after_number(std::int64_t on_first_page) const {
    std::int64_t number = on_first_page;
    if (!after_.empty() && !absl::SimpleAtoi(after_, &number)) refuse_token();
    return number;
  }
  // One more than fits, which tells whether there is a next page.
  int to_fetch() const { return size_ + 1; }

  // Returns the next page's token.
  template <class Item, class Key>
  std::string fill(google::protobuf::RepeatedPtrField<Item>& page, const std::vector<Item>& items,
                   const Key& key_of) const {
    const auto shown = std::min<std::int64_t>(size_, std::ssize(items));
    page.Add(items.begin(), items.begin() + shown);
    if (shown == std::ssize(items)) return "";
    return absl::WebSafeBase64Escape(fmt::to_string(std::invoke(key_of, items[shown - 1])));
  }

 private:
  [[noreturn]] static void refuse_token() { refuse("page_token is not one that this call gave"); }

  int size_;
  std::string after_;
};

}  // namespace hone::server
