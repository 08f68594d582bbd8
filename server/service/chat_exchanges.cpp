#include "server/service/chat_exchanges.h"

#include "common/base/error.h"
#include "common/base/limits.h"

namespace hone::server {

ChatExchanges::Exchange::Exchange(ChatExchanges& all, JobId job, v1::Chat chat)
    : all_(all), job_(job), chat_(std::move(chat)) {
  const std::lock_guard lock(all_.mutex_);
  all_.line_of(job_).waiting.push_back(this);
  all_.by_id_[chat_.id()] = this;
  all_.notifier_.notify(job_);
}

ChatExchanges::Exchange::~Exchange() {
  const std::lock_guard lock(all_.mutex_);
  all_.by_id_.erase(chat_.id());
  const auto line = all_.lines_.find(job_);
  if (line == all_.lines_.end()) return;
  line->second.waiting.remove(this);
  line->second.last_used = all_.clock_();
  all_.notifier_.notify(job_);
}

std::vector<v1::ChatPiece> ChatExchanges::Exchange::take(Seconds timeout) {
  std::unique_lock lock(all_.mutex_);
  arrived_.wait_for(lock, timeout, [&] { return !pieces_.empty(); });
  return std::exchange(pieces_, {});
}

bool ChatExchanges::Exchange::is_broken_off(const std::string& present_lease) const {
  const std::lock_guard lock(all_.mutex_);
  return last_push_ > 0 && pieces_.empty() && lease_id_ != present_lease;
}

bool ChatExchanges::Exchange::is_held_back() const {
  const std::lock_guard lock(all_.mutex_);
  const auto line = all_.lines_.find(job_);
  return lease_id_.empty() && line != all_.lines_.end() && line->second.makes_way;
}

ChatExchanges::Line& ChatExchanges::line_of(JobId job) {
  return lines_.try_emplace(job, Line{.last_used = clock_()}).first->second;
}

v1::PullChatsResponse ChatExchanges::pull(const JobRecord& record,
                                          const v1::PullChatsRequest& request, bool has_rival) {
  // A free device would have taken the rival by then.
  constexpr Seconds kRivalsWait{2};
  v1::PullChatsResponse response;
  const std::set known(request.known_ids().begin(), request.known_ids().end());
  const std::lock_guard lock(mutex_);
  for (const std::string& id : known) {
    if (!by_id_.contains(id)) response.add_dropped_ids(id);
  }
  if (record.job().stopping() != v1::Interruption::CAUSE_UNSPECIFIED) return response;
  Line& line = line_of(job_id(record.job().name()));
  line.rival_since = has_rival ? std::optional(line.rival_since.value_or(clock_())) : std::nullopt;
  line.makes_way = has_rival && clock_() - *line.rival_since > kRivalsWait;
  if (line.makes_way) {
    response.set_leave(std::cmp_equal(known.size(), response.dropped_ids_size()));
    return response;
  }
  for (std::size_t bytes = 0; Exchange * exchange : line.waiting) {
    if (bytes >= limits::kBatchBytes) break;
    if (exchange->last_push_ > 0 || known.contains(exchange->chat_.id())) continue;
    exchange->lease_id_ = record.lease_id();
    exchange->lease_holder_ = record.lease_holder();
    bytes += (*response.add_chats() = exchange->chat_).ByteSizeLong();
  }
  return response;
}

void ChatExchanges::push(const v1::PushChatsRequest& request, const std::string& user) {
  std::set<Exchange*> reached;
  const std::lock_guard lock(mutex_);
  for (const v1::ChatPiece& piece : request.pieces()) {
    const auto found = by_id_.find(piece.chat_id());
    if (found == by_id_.end()) continue;
    Exchange& exchange = *found->second;
    const bool is_its_own = !exchange.lease_id_.empty() &&
                            exchange.lease_id_ == request.lease().id() &&
                            exchange.lease_holder_ == user;
    if (!is_its_own || request.number() <= exchange.last_push_) continue;
    if (piece.index() < 0 || piece.index() >= exchange.chat_.generation().n())
      refuse("the chat has no answer {}", piece.index());
    exchange.pieces_.push_back(piece);
    reached.insert(&exchange);
  }
  for (Exchange* exchange : reached) {
    exchange->last_push_ = request.number();
    exchange->arrived_.notify_one();
  }
}

Seconds ChatExchanges::idle_time(JobId job) {
  const std::lock_guard lock(mutex_);
  const Line& line = line_of(job);
  return line.waiting.empty() ? clock_() - line.last_used : Seconds(0);
}

void ChatExchanges::forget(JobId job) {
  const std::lock_guard lock(mutex_);
  lines_.erase(job);
}

}  // namespace hone::server
