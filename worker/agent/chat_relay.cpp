#include "worker/agent/chat_relay.h"

#include "common/base/hash.h"

namespace hone::agent {

ChatRelay::ChatRelay(const Context& context, v1::Lease lease, const rpc::Transfers& transfers,
                     fs::path folder)
    : context_(context),
      lease_(std::move(lease)),
      transfers_(transfers),
      folder_(std::move(folder)) {}

fs::path ChatRelay::fetch_adapter(const Files& files, const std::stop_token& stop) {
  Sha256 identity;
  for (const v1::File& file : files) identity.add(file.sha256() + file.path());
  fs::path folder = folder_ / identity.finish();
  if (!fetched_.insert(folder).second) return folder;
  for (const v1::File& file : files)
    transfers_.download(file, folder / checked_relative(file.path()), stop);
  return folder;
}

internal::ChatOrders ChatRelay::pull(const std::stop_token& stop) {
  v1::PullChatsRequest request;
  *request.mutable_lease() = lease_;
  request.mutable_known_ids()->Add(known_ids_.begin(), known_ids_.end());
  const auto response = context_.connection.call(&Stub::PullChats, request, stop);

  internal::ChatOrders news;
  news.set_leave(response.leave());
  *news.mutable_dropped_ids() = response.dropped_ids();
  for (const std::string& id : response.dropped_ids()) known_ids_.erase(id);
  for (const v1::Chat& chat : response.chats()) {
    known_ids_.insert(chat.id());
    internal::ChatOrders::Order& order = *news.add_orders();
    *order.mutable_chat() = chat;
    if (!chat.adapter().empty()) order.set_adapter_folder(fetch_adapter(chat.adapter(), stop));
  }
  return news;
}

void ChatRelay::push(const internal::ChatPieces& pieces, const std::stop_token& stop) {
  v1::PushChatsRequest request;
  *request.mutable_lease() = lease_;
  request.set_number(++pushes_);
  *request.mutable_pieces() = pieces.pieces();
  context_.connection.call(&Stub::PushChats, request, stop);
}

}  // namespace hone::agent
