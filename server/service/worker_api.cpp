#include "common/base/stopwatch.h"
#include "server/base/placement.h"
#include "server/service/api.h"
#include "server/service/chat_sessions.h"
#include "server/service/dispatcher.h"

namespace hone::server {
namespace {

// Asks again at each news of the topic, for up to a second.
template <class Ask, class IsNews>
auto wait_a_moment(const Call& call, Bus::Topic topic, const Ask& ask, const IsNews& is_news) {
  constexpr double kSecondsToWait = 1;
  Bus::Subscription news(call.server.bus, topic);
  for (const Stopwatch watch;; news.wait_for(Seconds(kSecondsToWait - watch.seconds()))) {
    auto response = ask();
    if (is_news(response) || watch.seconds() >= kSecondsToWait) return response;
  }
}

}  // namespace

v1::AnnounceWorkerResponse answer(const Call& call, const v1::AnnounceWorkerRequest& request) {
  Dispatcher(call.server, call.caller).announce(request);
  v1::AnnounceWorkerResponse response;
  response.set_lease_seconds(call.server.options.lease.count());
  return response;
}

// Of a thousand idle devices that are alike, one new job wakes only the first.
v1::ClaimJobResponse answer(const Call& call, const v1::ClaimJobRequest& request) {
  const Dispatcher dispatcher(call.server, call.caller);
  Bus::Subscription news(
      call.server.bus, topic::kWaitingJobs,
      likeness_of(request.worker(), request.has_device() ? &request.device() : nullptr));
  Dispatcher::Claim claim = dispatcher.claim(request);
  if (claim.response.has_job()) return claim.response;
  if (claim.is_offered || claim.is_drained) news.leave_group();
  if (!news.wait_for(std::min(call.server.options.lease / 3, Seconds(10)))) return {};
  call.require_present();
  claim = dispatcher.claim(request);
  if (!claim.response.has_job() && !claim.is_offered && !claim.is_drained) news.settle();
  return claim.response;
}

v1::ReportProgressResponse answer(const Call& call, const v1::ReportProgressRequest& request) {
  return Dispatcher(call.server, call.caller).report(request);
}

v1::RequestScoresResponse answer(const Call& call, const v1::RequestScoresRequest& request) {
  return wait_a_moment(
      call, job_id(request.lease().job()),
      [&] { return Dispatcher(call.server, call.caller).request_scores(request); },
      [](const v1::RequestScoresResponse& response) { return response.has_scores(); });
}

v1::PullChatsResponse answer(const Call& call, const v1::PullChatsRequest& request) {
  return wait_a_moment(
      call, job_id(request.lease().job()), [&] { return pull_chats(call, request); },
      [](const v1::PullChatsResponse& response) { return response.ByteSizeLong() > 0; });
}

v1::PushChatsResponse answer(const Call& call, const v1::PushChatsRequest& request) {
  call.server.chats.push(request, call.caller.user());
  return {};
}

v1::FinishLeaseResponse answer(const Call& call, const v1::FinishLeaseRequest& request) {
  Dispatcher(call.server, call.caller).finish(request);
  return {};
}

}  // namespace hone::server
