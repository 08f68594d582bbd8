#include "server/service/tokens.h"

#include <absl/strings/numbers.h>
#include <spdlog/spdlog.h>

#include <regex>

#include "common/base/error.h"
#include "common/base/hash.h"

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

Tokens::Tokens(Store& store) : store_(store) {
  store_.read([&](Tables& tables) {
    Rows rows = tables.database.query("SELECT secret_sha256, token FROM tokens ORDER BY id");
    while (rows.next()) {
      const std::string name = fmt::format("tokens/{}", tokens_.size() + 1);
      v1::Token token = rows.message<v1::Token>(1).value_or(v1::Token());
      if (token.name() != name || token.role() == v1::Token::ROLE_UNSPECIFIED) {
        spdlog::error("the record of {} is damaged, so it counts as revoked", name);
        token.Clear();
        token.set_name(name);
        *token.mutable_revoke_time() = timestamp_now();
      }
      remember(rows.bytes(0), token);
    }
  });
}

void Tokens::remember(const std::string& secret_sha256, const v1::Token& token) {
  const std::lock_guard lock(mutex_);
  index_by_hash_[secret_sha256] = tokens_.size();
  tokens_.push_back(token);
}

bool Tokens::is_open() const {
  const std::shared_lock lock(mutex_);
  return tokens_.empty();
}

Caller Tokens::authenticate(const std::string& secret) const {
  const std::shared_lock lock(mutex_);
  if (tokens_.empty()) return {};
  if (secret.empty()) {
    fail(Code::kUnauthenticated,
         "this server needs a token: pass --credentials, or set HONE_TOKEN");
  }
  const auto found = index_by_hash_.find(sha256(secret));
  if (found == index_by_hash_.end())
    fail(Code::kUnauthenticated, "this server does not know the token");
  const v1::Token& token = tokens_[found->second];
  if (token.has_revoke_time()) fail(Code::kUnauthenticated, "the token has been revoked");
  return token;
}

void Tokens::require_unrevoked(const Caller& caller) const {
  if (caller.name().empty()) return;
  const std::shared_lock lock(mutex_);
  if (tokens_[token_id(caller.name()) - 1].has_revoke_time()) {
    fail(Code::kUnauthenticated, "the token has been revoked");
  }
}

v1::Token Tokens::create(const v1::CreateTokenRequest& request) {
  check_request(request);
  const std::lock_guard changing(changing_);
  if (const auto known = index_by_hash_.find(request.secret_sha256());
      known != index_by_hash_.end()) {
    const v1::Token& token = tokens_[known->second];
    if (token.user() == request.token().user() && token.role() == request.token().role())
      return token;
    fail(Code::kAlreadyExists, "that secret belongs to {}", token.name());
  }
  const std::int64_t id = std::ssize(tokens_) + 1;
  v1::Token token;
  token.set_name(fmt::format("tokens/{}", id));
  token.set_user(request.token().user());
  token.set_role(request.token().role());
  token.set_max_priority(request.token().max_priority());
  *token.mutable_create_time() = timestamp_now();
  store_.write([&](Tables& tables) {
    tables.database.run("INSERT INTO tokens VALUES (?, ?, ?)", id, request.secret_sha256(), token);
  });
  remember(request.secret_sha256(), token);
  return token;
}

v1::Token Tokens::revoke(const std::string& name) {
  const std::int64_t id = token_id(name);
  const std::lock_guard changing(changing_);
  if (id < 1 || id > std::ssize(tokens_)) fail(Code::kNotFound, "there is no token {}", id);
  v1::Token token = tokens_[id - 1];
  if (token.has_revoke_time()) return token;
  if (is_live_admin(token) && std::ranges::count_if(tokens_, is_live_admin) == 1) {
    fail(Code::kFailedPrecondition, "token {} is the last admin token; create another first", id);
  }
  *token.mutable_revoke_time() = timestamp_now();
  store_.write([&](Tables& tables) {
    tables.database.run("UPDATE tokens SET token = ? WHERE id = ?", token, id);
  });
  const std::lock_guard lock(mutex_);
  return tokens_[id - 1] = token;
}

std::vector<v1::Token> Tokens::list() const {
  const std::shared_lock lock(mutex_);
  return tokens_;
}

}  // namespace hone::server
