#pragma once

#include <map>
#include <shared_mutex>
#include <string>
#include <vector>

#include "server/bus/bus.h"
#include "server/service/caller.h"

namespace hone::server {

// The tokens, of whose secrets only hashes are known. They are stored, and looked up in memory.
// A secret that another server has just added is found at once, and its revocations with `reload`.
// Safe to share between threads.
class Tokens {
 public:
  Tokens(Store& store, Bus& bus);

  void reload();

  // A revoked token is kept, so a server that has had one never opens again.
  bool is_open() const;
  // These throw Code::kUnauthenticated.
  Caller authenticate(const std::string& secret);
  void require_unrevoked(const Caller& caller) const;

  // A secret that is known gives its token as it is, revoked or not.
  v1::Token create(const v1::CreateTokenRequest& request);
  v1::Token revoke(const std::string& name);
  // Oldest first.
  std::vector<v1::Token> list() const;

 private:
  bool knows(const std::string& secret_sha256) const;
  void spread_change();

  Store& store_;
  Bus& bus_;
  // Held through a reload, and taken before `mutex_`.
  std::mutex reloading_;
  mutable std::shared_mutex mutex_;
  // The token `tokens/N` is the Nth.
  std::vector<v1::Token> tokens_;
  std::map<std::string, std::size_t> index_by_hash_;
  // Also if the database has been replaced by an older one.
  bool has_had_any_ = false;
};

// Refuses anything but `tokens/{number}`.
std::int64_t token_id(const std::string& name);

}  // namespace hone::server
