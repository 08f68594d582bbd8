// NCCL, as Gloo behind NCCL's rules: tensors are on the device, a collective runs on a stream of
// its own, and `wait` only makes the caller's stream follow it.
#include <c10/core/impl/VirtualGuardImpl.h>

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "tests/standin/machine.h"
#include "tests/standin/memory.h"
#include "worker/parallel/nccl.h"

namespace hone::standin {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Started = c10::intrusive_ptr<c10d::Work>;

// Like NCCL's, it keeps its tensors until it is waited for.
class Collective final : public c10d::Work {
 public:
  Collective(c10::Stream stream, Tensors kept) : kept_(std::move(kept)) { done_.record(stream); }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    done_.block(current_stream());
    kept_.clear();
    return true;
  }

 private:
  c10::Event done_{c10::kCUDA};
  Tensors kept_;
};

class Nccl final : public c10d::Backend {
 public:
  explicit Nccl(c10::intrusive_ptr<c10d::Backend> gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

  Started allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return run(tensors, [&](Tensors& on_cpu) { return gloo_->allreduce(on_cpu, options); });
  }
  Started _reduce_scatter_base(Tensor& share, Tensor& whole,
                               const c10d::ReduceScatterOptions& options) override {
    check_sizes(whole, share);
    return run({share, whole}, [&](Tensors& on_cpu) {
      return gloo_->_reduce_scatter_base(on_cpu[0], on_cpu[1], options);
    });
  }
  Started _allgather_base(Tensor& whole, Tensor& share,
                          const c10d::AllgatherOptions& options) override {
    check_sizes(whole, share);
    return run({whole, share}, [&](Tensors& on_cpu) {
      return gloo_->_allgather_base(on_cpu[0], on_cpu[1], options);
    });
  }
  void shutdown() override { gloo_->shutdown(); }

 private:
  void check_sizes(const Tensor& whole, const Tensor& share) const {
    TORCH_CHECK(
        whole.scalar_type() == share.scalar_type() && whole.numel() == share.numel() * getSize(),
        "the whole must have the share's type, and its size times the number of ranks");
  }

  Started run(const Tensors& tensors, const std::function<Started(Tensors&)>& start) const {
    auto lock = lock_machine();
    c10::Event ready(c10::kCUDA);
    ready.record(current_stream());
    ready.block(stream_);
    const Ticket work = enqueue(stream_);
    Tensors on_cpu;
    for (const Tensor& tensor : tensors) {
      TORCH_CHECK(tensor.device() == stream_.device() && tensor.is_non_overlapping_and_dense(),
                  "NCCL's tensors must be on its card, and dense");
      on_cpu.push_back(reachable(tensor, work));
    }
    charge("nccl", static_cast<std::int64_t>(tensors.front().nbytes() + tensors.back().nbytes()));
    // A checkpoint's thread may need the device while the other ranks are awaited.
    lock.unlock();
    start(on_cpu)->wait();
    return c10::make_intrusive<Collective>(stream_, tensors);
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  c10::Stream stream_ =
      c10::impl::VirtualGuardImpl(c10::kCUDA).getNewStream(current_stream().device());
};

}  // namespace
}  // namespace hone::standin

namespace hone::parallel {

c10::intrusive_ptr<c10d::Backend> connect_nccl(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, int size, const std::string& interface,
                                               std::chrono::milliseconds timeout) {
  const auto options = c10d::ProcessGroupGloo::Options::create(timeout);
  options->devices = {c10d::ProcessGroupGloo::createDeviceForInterface(interface)};
  return c10::make_intrusive<standin::Nccl>(
      c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options));
}

}  // namespace hone::parallel
