// The way into the service. Every call of every transport passes it.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "common/base/error.h"
#include "server/service/server_state.h"

namespace hone::server {

// What a transport knows of the other end.
struct Peer {
  // Of its token.
  std::string secret;
  // Whether it is a process of the account that runs the server.
  std::function<bool()> is_own_account;
  std::function<bool()> has_left;
};

// The secret in the value of an `authorization` header; empty if it has none.
std::string bearer_secret(const std::string& authorization);

// Logs the errors that concern the operator, and not only the caller.
void log_failure(const std::string& what, const Error& error);

// A call that has been admitted. A stream counts against its user while any copy of this lives.
struct Call {
  // For a call that lasts. Throws once the client has left or its token has been revoked.
  void require_present() const;

  ServerState& server;
  Caller caller;
  std::function<bool()> has_left;
  std::shared_ptr<void> stream;
};

// Finds the caller, checks their role against one table, and bounds their streams. It must outlive
// its calls. Safe to share between threads.
class Authorizer {
 public:
  // A server without tokens admits only its own account, unless it `is_public`.
  Authorizer(ServerState& server, bool is_public) : server_(server), is_public_(is_public) {}

  // `action` is the name of an RPC, or of something that only HTTP offers.
  Call admit(const std::string& action, const Peer& peer);
  bool is_open() const { return server_.tokens.is_open(); }

 private:
  std::shared_ptr<void> open_stream(const std::string& user);

  ServerState& server_;
  bool is_public_;
  std::mutex mutex_;
  std::map<std::string, int> streams_;
};

}  // namespace hone::server
