#include "server/api/authorizer.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <set>

#include "common/base/error.h"
#include "common/base/socket_owner.h"
#include "common/base/stopwatch.h"

namespace hone::server {
namespace {

using v1::Token;

struct Rule {
  std::set<Token::Role> roles;
  bool is_stream = false;
};

// A method that is not here cannot be called.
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
        {"AnnounceWorker", {worker}},
        {"ClaimJob", {worker}},
        {"ReportProgress", {worker}},
        {"RequestScores", {worker}},
        {"FinishLease", {worker}},
        {"CreateToken", {admin}},
        {"ListTokens", {admin}},
        {"RevokeToken", {admin}},
        {"GetCaller", {{Token::ADMIN, Token::USER, Token::VIEWER, Token::WORKER}}}};
  }();
  return kRules;
}

std::string secret_of(const grpc::ServerContext& context) {
  const auto header = context.client_metadata().find("authorization");
  if (header == context.client_metadata().end()) return "";
  const std::string value(header->second.begin(), header->second.end());
  const std::string scheme = "bearer ";
  return absl::StartsWithIgnoreCase(value, scheme) ? value.substr(scheme.size()) : "";
}

}  // namespace

// Each stream has a thread of its own, for as long as it is open.
class Authorizer::Stream {
 public:
  Stream(Authorizer& authorizer, const std::string& user) : authorizer_(authorizer), user_(user) {
    const std::lock_guard lock(authorizer_.mutex_);
    if (authorizer_.streams_[user_] >= authorizer_.most_streams_) {
      fail(Code::kResourceExhausted, "a user may have {} streams open (--max_user_streams)",
           authorizer_.most_streams_);
    }
    ++authorizer_.streams_[user_];
  }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() {
    const std::lock_guard lock(authorizer_.mutex_);
    --authorizer_.streams_[user_];
  }

 private:
  Authorizer& authorizer_;
  const std::string& user_;
};

Authorizer::Authorizer(const Tokens& tokens, Metrics& metrics, int most_streams_a_user,
                       bool own_account_only)
    : tokens_(tokens),
      metrics_(metrics),
      most_streams_(most_streams_a_user),
      own_account_only_(own_account_only) {
  for (const auto& [method, rule] : rules()) metrics.declare_call(method);
}

void Authorizer::listen_at(const std::string& host, int port) {
  const std::lock_guard lock(mutex_);
  host_ = host;
  port_ = port;
}

// gRPC writes a peer as `ipv4:HOST:PORT` or `ipv6:%5BHOST%5D:PORT`.
void Authorizer::require_own_account(const std::string& peer) {
  std::unique_lock lock(mutex_);
  if (port_ == 0) fail(Code::kUnavailable, "the server is starting");
  lock.unlock();
  const auto bare = [](const std::string& host) {
    return absl::StrReplaceAll(host, {{"%5B", ""}, {"%5D", ""}, {"[", ""}, {"]", ""}});
  };
  const std::size_t start = peer.find(':') + 1;
  const std::size_t colon = peer.rfind(':');
  const auto theirs =
      SocketAddress::of(bare(peer.substr(start, colon - start)), std::stoi(peer.substr(colon + 1)));
  const char* localhost = theirs && theirs->is_ipv4() ? "127.0.0.1" : "::1";
  const auto ours = SocketAddress::of(host_ == "localhost" ? localhost : bare(host_), port_);
  if (theirs && ours && socket_owner(*theirs, *ours) == ::geteuid()) return;
  fail(Code::kPermissionDenied,
       "this server has no tokens, so it admits only the account that runs it; to let others in, "
       "give it the credentials that `hone-server init` makes");
}

grpc::Status Authorizer::serve(grpc::ServerContext* context, const std::string& method,
                               const std::function<void(const Caller&)>& handler) {
  const Stopwatch watch;
  grpc::Status status;
  try {
    const Rule& rule = rules().at(method);
    if (own_account_only_) require_own_account(context->peer());
    const Caller caller = tokens_.authenticate(secret_of(*context));
    if (caller.role() != Token::ROLE_UNSPECIFIED && !rule.roles.contains(caller.role())) {
      fail(Code::kPermissionDenied, "a token of the role {} may not call {}",
           absl::AsciiStrToLower(Token::Role_Name(caller.role())), method);
    }
    // A worker's streams are bounded by its leases, and a whole fleet may share one token.
    std::optional<Stream> stream;
    if (rule.is_stream && caller.role() != Token::WORKER) stream.emplace(*this, caller.user());
    handler(caller);
  } catch (const std::exception& exception) {
    const Error error = to_error(exception);
    if (error.code() == Code::kInternal) spdlog::error("{}: {}", method, error.what());
    if (error.code() == Code::kResourceExhausted) spdlog::warn("{}: {}", method, error.what());
    status = {static_cast<grpc::StatusCode>(error.code()), error.what()};
  }
  metrics_.observe_call(method, status.error_code(), watch.seconds());
  return status;
}

void Authorizer::require_present(grpc::ServerContext* context, const Caller& caller) const {
  if (context->IsCancelled()) fail(Code::kCancelled, "the client has left");
  tokens_.require_unrevoked(caller);
}

}  // namespace hone::server
