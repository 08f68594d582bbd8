#include "server/service/authorizer.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <spdlog/spdlog.h>

#include <set>

#include "common/base/error.h"

namespace hone::server {
namespace {

using v1::Token;

struct Rule {
  std::set<Token::Role> roles;
  bool is_stream = false;
};

// An action that is not here cannot be called.
const std::map<std::string, Rule>& rules() {
  static const std::map<std::string, Rule> kRules = [] {
    const std::set admin = {Token::ADMIN};
    const std::set owners = {Token::ADMIN, Token::USER};
    const std::set readers = {Token::ADMIN, Token::USER, Token::VIEWER};
    const std::set senders = {Token::ADMIN, Token::USER, Token::WORKER};
    const std::set worker = {Token::WORKER};
    return std::map<std::string, Rule>{
        {"SubmitJob", {owners}},
        {"CancelJob", {owners}},
        {"PauseJob", {owners}},
        {"ResumeJob", {owners}},
        {"DeleteJob", {owners}},
        {"ShareJob", {owners}},
        {"DeleteCheckpoint", {owners}},
        {"WatchRollouts", {owners, true}},
        {"SubmitScores", {owners}},
        {"GetJob", {readers}},
        {"ListJobs", {readers}},
        {"WatchJob", {readers, true}},
        {"GetCheckpoint", {readers}},
        {"ListCheckpoints", {readers}},
        {"ListWorkers", {readers}},
        {"DrainWorker", {admin}},
        {"GetBlob", {senders}},
        {"WriteBlob", {senders, true}},
        {"ReadBlob", {senders, true}},
        {"WriteFile", {owners, true}},
        {"ReadFile", {owners, true}},
        {"GetFile", {owners}},
        {"DeleteFile", {owners}},
        {"Chat", {owners, true}},
        {"AnnounceWorker", {worker}},
        {"ClaimJob", {worker}},
        {"ReportProgress", {worker}},
        {"RequestScores", {worker}},
        {"PullChats", {worker}},
        {"PushChats", {worker}},
        {"FinishLease", {worker}},
        {"CreateToken", {admin}},
        {"ListTokens", {admin}},
        {"RevokeToken", {admin}},
        {"ListUsers", {readers}},
        {"LimitUser", {admin}},
        {"GetCaller", {{Token::ADMIN, Token::USER, Token::VIEWER, Token::WORKER}}}};
  }();
  return kRules;
}

}  // namespace

std::string bearer_secret(const std::string& authorization) {
  const std::string scheme = "bearer ";
  return absl::StartsWithIgnoreCase(authorization, scheme) ? authorization.substr(scheme.size())
                                                           : "";
}

void log_failure(const std::string& what, const Error& error) {
  if (error.code() == Code::kInternal) spdlog::error("{}: {}", what, error.what());
  if (error.code() == Code::kResourceExhausted) spdlog::warn("{}: {}", what, error.what());
}

void Call::require_present() const {
  if (has_left()) fail(Code::kCancelled, "the client has left");
  server.tokens.require_unrevoked(caller);
}

// Each stream has a thread of its own, for as long as it is open.
std::shared_ptr<void> Authorizer::open_stream(const std::string& user) {
  const int most = server_.options.most_streams_a_user;
  const std::lock_guard lock(mutex_);
  if (streams_[user] >= most)
    fail(Code::kResourceExhausted, "a user may have {} streams open (--max_user_streams)", most);
  ++streams_[user];
  return {nullptr, [this, user](void*) {
            const std::lock_guard closing(mutex_);
            --streams_[user];
          }};
}

Call Authorizer::admit(const std::string& action, const Peer& peer) {
  const Rule& rule = rules().at(action);
  if (is_open() && !is_public_ && !peer.is_own_account()) {
    fail(Code::kPermissionDenied,
         "this server has no tokens, so it admits only the account that runs it; to let others in, "
         "give it the credentials that `hone-server init` makes");
  }
  Call call{server_, server_.tokens.authenticate(peer.secret), peer.has_left};
  const Token::Role role = call.caller.role();
  if (role != Token::ROLE_UNSPECIFIED && !rule.roles.contains(role)) {
    fail(Code::kPermissionDenied, "a token of the role {} may not call {}",
         absl::AsciiStrToLower(Token::Role_Name(role)), action);
  }
  // A worker's streams are bounded by its leases, and a whole fleet may share one token.
  // Without tokens, any transfer may be a worker's.
  const bool may_be_worker = role == Token::WORKER || (role == Token::ROLE_UNSPECIFIED &&
                                                       rule.roles.contains(Token::WORKER));
  if (rule.is_stream && !may_be_worker) call.stream = open_stream(call.caller.user());
  return call;
}

}  // namespace hone::server
