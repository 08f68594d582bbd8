#include "server/service/users.h"

#include <absl/strings/numbers.h>

#include <regex>

#include "common/base/error.h"
#include "common/base/text.h"

namespace hone::server {
namespace {

Day parse_day(const std::string& text, const char* which, Day unset) {
  if (text.empty()) return unset;
  static const std::regex kDay(R"((\d{4})-(\d\d?)-(\d\d?))");
  if (std::smatch parts; text.size() <= 10 && std::regex_match(text, parts, kDay)) {
    const auto day =
        std::chrono::year(std::stoi(parts[1])) / std::stoi(parts[2]) / std::stoi(parts[3]);
    if (day.ok()) return day;
  }
  refuse("the {} day must be a date like 2026-03-31, not {:?}", which, text);
}

bool may_submit(const v1::Token& token) {
  return (token.role() == v1::Token::USER || token.role() == v1::Token::ADMIN) &&
         !token.has_revoke_time();
}

std::vector<std::string> names_of_users(const Tokens& tokens) {
  std::vector<std::string> names;
  for (const v1::Token& token : tokens.list()) {
    if (may_submit(token)) names.push_back(token.user());
  }
  return names;
}

}  // namespace

void require_user(ServerState& server, const std::string& name) {
  server.tokens.reload();
  const std::vector<std::string> names = names_of_users(server.tokens);
  if (std::ranges::count(names, name) > 0) return;
  fail(Code::kNotFound, "there is no user {:?}{}", name,
       server.tokens.is_open() ? ": a server without tokens has none"
                               : " with a token of the role user or admin");
}

std::vector<v1::User> list_users(ServerState& server, const Caller& caller,
                                 const v1::ListUsersRequest& period) {
  using std::chrono::days;
  using Hours = std::chrono::duration<double, std::ratio<3600>>;
  const Day first = parse_day(period.first_day(), "first", Day(days(1)));
  const Day last = parse_day(period.last_day(), "last", Day(days(1'000'000)));
  if (last < first) refuse("the last day lies before the first");

  std::map<std::string, v1::User> users;
  server.tokens.reload();
  for (const std::string& name : names_of_users(server.tokens)) users[name];
  server.store.read([&](Tables& tables) {
    for (const auto& [name, cap] : tables.users.caps()) users[name].set_max_devices(cap);
    for (const auto& [name, time] : tables.users.device_time(first, last))
      users[name].set_device_hours(Hours(time).count());
    for (const auto& [name, bytes] : tables.references.bytes_by_user()) {
      if (bytes > 0) users[name].set_stored_bytes(bytes);
    }
    const Seconds now(seconds_of(timestamp_now()));
    for (const JobRecord& lease : tables.jobs.lease_outlines()) {
      if (lease.device().empty()) continue;
      v1::User& user = users[lease.job().owner()];
      const int devices = 1 + lease.replicas_size();
      user.set_devices(user.devices() + devices);
      const Seconds held =
          std::min<Seconds>(now, (last + days(1)).time_since_epoch()) -
          std::max<Seconds>(from_micros(lease.lease_start_time()), first.time_since_epoch());
      if (held > Seconds(0))
        user.set_device_hours(user.device_hours() + devices * Hours(held).count());
    }
  });
  std::vector<v1::User> seen;
  for (auto& [name, user] : users) {
    user.set_name("users/" + name);
    if (may_see(caller, name)) seen.push_back(std::move(user));
  }
  return seen;
}

v1::User limit_user(ServerState& server, const v1::LimitUserRequest& request) {
  const std::string_view prefix = "users/";
  if (!request.name().starts_with(prefix))
    refuse("{:?} is not the name of a user, users/{{user}}", request.name());
  const std::string name = request.name().substr(prefix.size());
  if (request.max_devices() < 0) refuse("max_devices cannot be negative");
  // The jobs of a user whose tokens are revoked go on.
  const auto find = [&] {
    const std::vector<v1::User> users = list_users(server, {}, {});
    const auto found = std::ranges::find(users, request.name(), &v1::User::name);
    return found == users.end() ? std::nullopt : std::optional(*found);
  };
  if (!find()) require_user(server, name);
  server.store.write([&](Tables& tables) {
    tables.users.set_cap(
        name, request.has_max_devices() ? std::optional(request.max_devices()) : std::nullopt);
  });
  server.bus.publish(topic::kWaitingJobs);
  v1::User user = find().value_or(v1::User());
  user.set_name(request.name());
  return user;
}

}  // namespace hone::server
