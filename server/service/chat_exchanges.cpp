#include "server/service/chat_exchanges.h"

#include <spdlog/spdlog.h>

#include "common/base/error.h"
#include "common/base/limits.h"
#include "server/service/topics.h"

namespace hone::server {
namespace {

bool makes_way(Tables& tables, JobId job) {
  // A free device would have taken the rival by then.
  constexpr Seconds kRivalsWait{2};
  const std::optional<ChatTable::Line> line = tables.chats.line(job);
  return line && line->rivalled > kRivalsWait;
}

}  // namespace

ChatExchanges::Exchange::Exchange(ChatExchanges& all, JobId job, const v1::Chat& chat)
    : all_(all), job_(job), id_(chat.id()), news_(all.bus_, topic::answers(job)) {
  all_.store_.note([&](Tables& tables) {
    tables.chats.open_line(job);
    tables.chats.add(job, chat, all_.term_);
  });
  all_.bus_.publish(job_);
}

ChatExchanges::Exchange::~Exchange() {
  try {
    all_.store_.note([&](Tables& tables) { tables.chats.remove(id_); });
    all_.bus_.publish(job_);
  } catch (const std::exception& error) {
    spdlog::debug("a chat is left to lapse: {}", error.what());
  }
}

std::vector<v1::ChatPiece> ChatExchanges::Exchange::take(Seconds timeout) {
  news_.wait_for(timeout);
  if (Seconds(since_renewed_.seconds()) > all_.term_ / 4) {
    all_.store_.note([&](Tables& tables) { tables.chats.renew(id_, all_.term_); });
    since_renewed_ = {};
  }
  std::vector<v1::ChatPiece> pieces;
  for (const v1::PushChatsRequest& push : all_.store_.read(
           [&](Tables& tables) { return tables.chats.pushes_after(id_, last_taken_); })) {
    pieces.insert(pieces.end(), push.pieces().begin(), push.pieces().end());
    last_taken_ = push.number();
  }
  return pieces;
}

ChatRecord ChatExchanges::Exchange::find(Tables& tables) const {
  std::optional<ChatRecord> chat = tables.chats.find(id_);
  if (!chat) fail(Code::kUnavailable, "the answer broke off, as the database was away");
  return *std::move(chat);
}

bool ChatExchanges::Exchange::is_broken_off(Tables& tables,
                                            const std::string& present_lease) const {
  const ChatRecord chat = find(tables);
  return chat.last_push > 0 && chat.last_push == last_taken_ && chat.lease_id != present_lease;
}

bool ChatExchanges::Exchange::is_held_back(Tables& tables) const {
  return makes_way(tables, job_) && find(tables).lease_id.empty();
}

v1::PullChatsResponse ChatExchanges::pull(const JobRecord& record,
                                          const v1::PullChatsRequest& request, bool has_rival) {
  const JobId job = job_id(record.job().name());
  const std::set known(request.known_ids().begin(), request.known_ids().end());
  v1::PullChatsResponse response;
  store_.note([&](Tables& tables) {
    response.Clear();
    const std::vector<ChatRecord> waiting = tables.chats.of_job(job);
    for (const std::string& id : known) {
      if (std::ranges::count(waiting, id, &ChatRecord::id) == 0) response.add_dropped_ids(id);
    }
    if (record.job().stopping() != v1::Interruption::CAUSE_UNSPECIFIED) return;
    tables.chats.open_line(job);
    tables.chats.set_rivalled(job, has_rival);
    if (makes_way(tables, job))
      return response.set_leave(std::cmp_equal(known.size(), response.dropped_ids_size()));
    for (std::size_t bytes = 0; const ChatRecord& each : waiting) {
      if (bytes >= limits::kBatchBytes) break;
      if (known.contains(each.id)) continue;
      if (auto chat = tables.chats.give_out(each.id, record.lease_id(), record.lease_holder()))
        bytes += (*response.add_chats() = *std::move(chat)).ByteSizeLong();
    }
  });
  return response;
}

void ChatExchanges::push(const v1::PushChatsRequest& request, const std::string& user) {
  std::map<std::string, v1::PushChatsRequest> by_chat;
  for (const v1::ChatPiece& piece : request.pieces())
    *by_chat[piece.chat_id()].add_pieces() = piece;
  std::set<JobId> reached;
  store_.note([&](Tables& tables) {
    for (auto& [id, push] : by_chat) {
      const std::optional<ChatRecord> chat = tables.chats.find(id);
      const bool is_its_own = chat && !chat->lease_id.empty() &&
                              chat->lease_id == request.lease().id() && chat->lease_holder == user;
      if (!is_its_own || request.number() <= chat->last_push) continue;
      for (const v1::ChatPiece& piece : push.pieces()) {
        if (piece.index() < 0 || piece.index() >= chat->answers)
          refuse("the chat has no answer {}", piece.index());
      }
      push.set_number(request.number());
      tables.chats.add_push(id, push);
      reached.insert(chat->job);
    }
  });
  for (const JobId job : reached) bus_.publish(topic::answers(job));
}

Seconds ChatExchanges::idle_time(JobId job) {
  Seconds idle{0};
  store_.note([&](Tables& tables) {
    tables.chats.open_line(job);
    const std::optional<ChatTable::Line> line = tables.chats.line(job);
    idle = line && tables.chats.of_job(job).empty() ? line->unused : Seconds(0);
  });
  return idle;
}

void ChatExchanges::forget(JobId job) {
  store_.note([&](Tables& tables) { tables.chats.remove_line(job); });
}

void ChatExchanges::drop_lapsed() {
  for (const std::string& id : store_.read([](Tables& tables) { return tables.chats.lapsed(); }))
    store_.note([&](Tables& tables) { tables.chats.remove(id); });
}

}  // namespace hone::server
