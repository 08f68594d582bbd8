#include "client/cli/scorer.h"

#include "client/reward_command.h"
#include "common/base/stop.h"

namespace hone::cli {

using namespace std::chrono_literals;

Scorer::Scorer(const client::Endpoint& endpoint, const v1::Job& job, const std::string& command,
               const std::stop_token& stop) {
  const auto is_ready = std::make_shared<std::atomic<bool>>();
  std::packaged_task<void(std::stop_token)> serve([=](const std::stop_token& done) {
    const auto score = [&](const v1::Rollouts& rollouts) {
      return client::run_reward_command(command, rollouts, job.spec().reward_timeout_seconds(),
                                        done);
    };
    client::Client(endpoint, done).serve_as_scorer(job.name(), score, [&] { *is_ready = true; });
  });
  end_ = serve.get_future();
  thread_ = std::jthread(std::move(serve));
  while (!*is_ready && end_.wait_for(2ms) == std::future_status::timeout) throw_if_stopped(stop);
}

void Scorer::check() {
  if (end_.valid() && end_.wait_for(0s) == std::future_status::ready) end_.get();
}

}  // namespace hone::cli
