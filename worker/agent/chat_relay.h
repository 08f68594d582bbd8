#pragma once

#include <set>

#include "common/base/jobs.h"
#include "common/rpc/transfer.h"
#include "hone/internal/task.pb.h"
#include "worker/agent/context.h"

namespace hone::agent {

// Carries chats from the server to the trainer of a CHAT job, and their answers back. One thread
// may pull while another pushes. The context and the transfers must outlive it.
class ChatRelay {
 public:
  // Guest adapters are fetched into `folder`.
  ChatRelay(const Context& context, v1::Lease lease, const rpc::Transfers& transfers,
            fs::path folder);

  // Waits a moment for news.
  internal::ChatOrders pull(const std::stop_token& stop);
  void push(const internal::ChatPieces& pieces, const std::stop_token& stop);

 private:
  fs::path fetch_adapter(const Files& files, const std::stop_token& stop);

  const Context& context_;
  v1::Lease lease_;
  const rpc::Transfers& transfers_;
  fs::path folder_;
  std::set<std::string> known_ids_;
  std::set<fs::path> fetched_;
  std::int64_t pushes_ = 0;
};

}  // namespace hone::agent
