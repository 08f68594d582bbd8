#pragma once

#include <set>

#include "server/http/route.h"

namespace hone::server::http {

// The members of a request's JSON object, or its query. Null is unset. Whatever is wrong with one
// is an ApiError that names it.
class Parameters {
 public:
  // `path` names the object within the body.
  explicit Parameters(Json object, std::string path = "");
  // Numbers may be text.
  static Parameters of_text(const Strings& values);

  // Null if it is unset.
  Json take(const std::string& name);
  std::optional<std::string> text(const std::string& name);
  std::string required_text(const std::string& name);
  std::optional<bool> flag(const std::string& name);
  std::optional<double> number(const std::string& name, double least, double most);
  std::optional<std::int64_t> integer(const std::string& name, std::int64_t least,
                                      std::int64_t most);
  // Empty if it is unset.
  Json list(const std::string& name);
  Parameters object(const std::string& name);
  const Json& whole() const { return object_; }

  // Unsets those that are `auto`.
  void drop_auto();
  // Refuses it unless it is unset, or has one of the values that ask for nothing.
  void refuse_unless(const std::string& name, const Json& harmless, const std::string& reason);
  [[noreturn]] void refuse(const std::string& name, const std::string& fault) const;
  void refuse_unread() const;

 private:
  std::string full_name(const std::string& name) const;

  Json object_;
  std::string path_;
  bool is_text_ = false;
  std::set<std::string> read_;
};

}  // namespace hone::server::http
