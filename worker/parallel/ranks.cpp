#include "worker/parallel/ranks.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "common/base/listener.h"
#include "hone/build_settings.h"
#include "worker/parallel/nccl.h"

namespace hone::parallel {
namespace {

// A backend's end waits for its collectives, which after a failure may never be done. The process
// is about to be replaced then.
Group group_of(c10::intrusive_ptr<c10d::Backend> backend) {
  return Group(std::shared_ptr<c10d::Backend>(backend.release(), [](c10d::Backend* held) {
    if (std::uncaught_exceptions() == 0)
      c10::intrusive_ptr<c10d::Backend>::reclaim(held)->shutdown();
  }));
}

}  // namespace

Ranks meet(const Task& task, Reporter& reporter) {
  const v1::JobSpec& spec = task.job().spec();
  const auto size = static_cast<int>(spec.num_processes());
  if (size == 1 && spec.zero_stage() == 0) return {};
  const at::Device device(task.device().id());
  if (!device.is_cpu() && !(device.is_cuda() && HONE_CUDA))
    refuse("ranks run on cpu and cuda devices, and this is {}", device.str());

  const Listener listener(task.rank_address().empty() ? "127.0.0.1" : task.rank_address());
  const std::chrono::milliseconds timeout = std::chrono::seconds(spec.ddp_timeout());
  std::string place = task.meeting_place();
  c10d::TCPStoreOptions options{
      .isServer = task.rank() == 0, .waitWorkers = false, .timeout = timeout};
  if (options.isServer) {
    options.masterListenFd = listener.copy_descriptor();
    place = fmt::format("{}:{}", listener.address(), listener.port());
    if (size > 1) reporter.meet_at(place);
  }
  const std::size_t colon = place.rfind(':');
  options.port = std::stoi(place.substr(colon + 1));
  const std::string interface = device.is_cuda() ? listener.interface() : "";

  Ranks ranks;
  among_ranks([&] {
    const auto store = c10::make_intrusive<c10d::TCPStore>(place.substr(0, colon), options);
    const auto part_of_store = [&](const char* name) {
      return c10::make_intrusive<c10d::PrefixStore>(name, store);
    };
    const auto gloo = [&](const char* name) {
      const auto settings = c10d::ProcessGroupGloo::Options::create(timeout);
      settings->devices = {c10d::ProcessGroupGloo::createDeviceForHostname(listener.address())};
      return group_of(c10::make_intrusive<c10d::ProcessGroupGloo>(part_of_store(name), task.rank(),
                                                                  size, settings));
    };
    ranks.host = gloo("host");
    ranks.background = gloo("background");
    if (device.is_cpu()) ranks.device = gloo("device");
    if constexpr (HONE_CUDA) {
      if (device.is_cuda())
        ranks.device =
            group_of(connect_nccl(part_of_store("device"), task.rank(), size, interface, timeout));
    }
  });
  // NCCL takes its memory at the first collective, and that must be before the job plans the rest.
  if (!device.is_cpu()) ranks.device.sum(at::zeros({1}, device))();
  return ranks;
}

void hand_in_shares(const Group& group, const fs::path& folder, Reporter& reporter) {
  if (group.size() == 1) return;
  internal::FileList own;
  if (group.rank() > 0) *own.mutable_files() = reporter.share(make_folder(folder));
  internal::FileList all;
  for (const std::string& text : group.exchange(own.SerializeAsString())) all.MergeFromString(text);
  if (group.rank() == 0) reporter.adopt(all.files());
}

}  // namespace hone::parallel
