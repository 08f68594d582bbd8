#include "server/service/tokens.h"

#include <absl/strings/numbers.h>
#include <spdlog/spdlog.h>

#include <ranges>
#include <regex>

#include "common/base/error.h"
#include "common/base/hash.h"
#include "server/service/topics.h"

namespace hone::server {
namespace {

bool is_live_admin(const v1::Token& token) {
  return token.role() == v1::Token::ADMIN && !token.has_revoke_time();
}

void check_request(const v1::CreateTokenRequest& request) {
  static const std::regex kUser(R"([\w.@-]{1,64})");
  const v1::Token& token = request.token();
  if (token.user().size() > 64 || !std::regex_match(token.user(), kUser)) {
    refuse("a user's name is 1 to 64 letters, digits and ._@-, not '{}'", token.user());
  }
  if (token.role() == v1::Token::ROLE_UNSPECIFIED || !v1::Token::Role_IsValid(token.role())) {
    refuse("the token's role is missing");
  }
  if (token.max_priority() != 0 && token.role() != v1::Token::USER)
    refuse("max_priority is for the role user; an admin's priorities have no bound");
  if (!is_sha256(request.secret_sha256()) || request.secret_sha256() == sha256("")) {
    refuse("secret_sha256 is not the SHA-256 of a secret, in lower-case hexadecimal");
  }
}

}  // namespace

std::int64_t token_id(const std::string& name) {
  std::int64_t id = 0;
  if (!name.starts_with("tokens/") || !absl::SimpleAtoi(name.substr(7), &id)) {
    refuse("'{}' is not the name of a token, which is like tokens/3", name);
  }
  return id;
}

Tokens::Tokens(Store& store, Bus& bus) : store_(store), bus_(bus) {
  reload();
  for (const v1::Token& token : tokens_) {
    if (token.role() == v1::Token::ROLE_UNSPECIFIED)
      spdlog::error("the record of {} is damaged, so it counts as revoked", token.name());
  }
}

void Tokens::reload() {
  const std::lock_guard reloading(reloading_);
  auto stored = store_.read([](Tables& tables) { return tables.users.tokens(); });
  const std::lock_guard lock(mutex_);
  tokens_.clear();
  index_by_hash_.clear();
  for (auto& [secret_sha256, token] : stored) {
    index_by_hash_[secret_sha256] = tokens_.size();
    tokens_.push_back(std::move(token));
  }
  has_had_any_ |= !tokens_.empty();
}

void Tokens::spread_change() {
  bus_.publish(topic::kMembers);
  reload();
}

bool Tokens::knows(const std::string& secret_sha256) const {
  const std::shared_lock lock(mutex_);
  return index_by_hash_.contains(secret_sha256);
}

bool Tokens::is_open() const {
  const std::shared_lock lock(mutex_);
  return !has_had_any_;
}

Caller Tokens::authenticate(const std::string& secret) {
  const std::string hash = sha256(secret);
  if (store_.is_shared() && !secret.empty() && !knows(hash) &&
      store_.read([&](Tables& tables) { return tables.users.knows_secret(hash); }))
    reload();
  const std::shared_lock lock(mutex_);
  if (!has_had_any_) return {};
  if (secret.empty()) {
    fail(Code::kUnauthenticated,
         "this server needs a token: pass --credentials, or set HONE_TOKEN");
  }
  const auto found = index_by_hash_.find(hash);
  if (found == index_by_hash_.end())
    fail(Code::kUnauthenticated, "this server does not know the token");
  const v1::Token& token = tokens_[found->second];
  if (token.has_revoke_time()) fail(Code::kUnauthenticated, "the token has been revoked");
  return token;
}

void Tokens::require_unrevoked(const Caller& caller) const {
  if (caller.name().empty()) return;
  const std::shared_lock lock(mutex_);
  const std::int64_t id = token_id(caller.name());
  if (id > std::ssize(tokens_) || tokens_[id - 1].has_revoke_time()) {
    fail(Code::kUnauthenticated, "the token has been revoked");
  }
}

v1::Token Tokens::create(const v1::CreateTokenRequest& request) {
  check_request(request);
  v1::Token token;
  store_.write([&](Tables& tables) {
    const auto all = tables.users.tokens();
    for (const auto& [secret_sha256, known] : all) {
      if (secret_sha256 != request.secret_sha256()) continue;
      token = known;
      if (token.user() == request.token().user() && token.role() == request.token().role()) return;
      fail(Code::kAlreadyExists, "that secret belongs to {}", token.name());
    }
    token.set_name(fmt::format("tokens/{}", all.size() + 1));
    token.set_user(request.token().user());
    token.set_role(request.token().role());
    token.set_max_priority(request.token().max_priority());
    *token.mutable_create_time() = timestamp_now();
    tables.users.put_token(std::ssize(all) + 1, request.secret_sha256(), token);
  });
  spread_change();
  return token;
}

v1::Token Tokens::revoke(const std::string& name) {
  const std::int64_t id = token_id(name);
  v1::Token token;
  store_.write([&](Tables& tables) {
    const auto all = tables.users.tokens();
    if (id < 1 || id > std::ssize(all)) fail(Code::kNotFound, "there is no token {}", id);
    token = all[id - 1].second;
    if (token.has_revoke_time()) return;
    if (is_live_admin(token) && std::ranges::count_if(std::views::values(all), is_live_admin) == 1)
      fail(Code::kFailedPrecondition, "token {} is the last admin token; create another first", id);
    *token.mutable_revoke_time() = timestamp_now();
    tables.users.put_token(id, all[id - 1].first, token);
  });
  spread_change();
  return token;
}

std::vector<v1::Token> Tokens::list() const {
  const std::shared_lock lock(mutex_);
  return tokens_;
}

}  // namespace hone::server
