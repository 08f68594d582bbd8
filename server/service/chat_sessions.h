// A chat is answered by a CHAT job, which all of one user's chats with the same model share. The
// first of them makes the job, which is leased and displaced as any other, and ends once it is
// idle.
#pragma once

#include "common/base/stopwatch.h"
#include "server/service/authorizer.h"
#include "server/service/submission.h"

namespace hone::server {

// One chat, from its caller's side. Its answers stop when this goes.
class ChatCall {
 public:
  // `settings` name the model. With `wants_base`, that is a job, and the model that it began from
  // answers. The chat's id and adapter are filled in.
  ChatCall(Call call, const v1::JobSpec& settings, bool wants_base, v1::Chat chat);

  // Waits a moment, and may give none. Throws Code::kNotFound for a model that cannot be used, and
  // Code::kUnavailable if no device is to be had, or the worker is lost amid the answers.
  std::vector<v1::ChatPiece> next();

 private:
  void join();
  void check_job();

  Call call_;
  v1::Chat chat_;
  Submission session_;
  std::optional<ChatExchanges::Exchange> exchange_;
  Stopwatch since_served_;
  Stopwatch since_checked_;
};

// For the worker. Does not wait.
v1::PullChatsResponse pull_chats(const Call& call, const v1::PullChatsRequest& request);

// Deletes the CHAT jobs that no chat needs, and no device holds. To be called every second or so.
void sweep_chats(ServerState& server);

}  // namespace hone::server
