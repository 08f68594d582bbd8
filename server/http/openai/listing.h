#pragma once

#include "server/http/parameters.h"

namespace hone::server::http {

// One page of a list whose cursor is the id of the last item before it.
class Listing {
 public:
  // Ids are the prefix and a number. Refuses the parameters that nothing has read by now.
  Listing(Parameters& query, const std::string& prefix, int usual_size, int largest_size)
      : size_(static_cast<int>(query.integer("limit", 1, largest_size).value_or(usual_size))) {
    if (const auto id = query.text("after")) after_ = number_in(*id, prefix);
    query.refuse_unread();
  }

  std::optional<std::int64_t> after() const { return after_; }
  // One more than fits, which tells whether there is a next page.
  int to_fetch() const { return size_ + 1; }

  template <class Items, class Describe>
  Json fill(const Items& items, const Describe& describe) const {
    Json data = Json::array();
    for (const auto& item : items) {
      if (std::ssize(data) < size_) data.push_back(describe(item));
    }
    return {{"object", "list"},
            {"data", data},
            {"first_id", data.empty() ? Json() : data.front()["id"]},
            {"last_id", data.empty() ? Json() : data.back()["id"]},
            {"has_more", std::ssize(items) > size_}};
  }

 private:
  int size_;
  std::optional<std::int64_t> after_;
};

}  // namespace hone::server::http
