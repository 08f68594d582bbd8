#include "worker/parallel/nccl.h"

#include <cstdlib>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

namespace hone::parallel {

c10::intrusive_ptr<c10d::Backend> connect_nccl(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, int size, const std::string& interface,
                                               std::chrono::milliseconds timeout) {
  ::setenv("NCCL_SOCKET_IFNAME", ("=" + interface).c_str(), 1);
  // Its status service would listen on a fixed port of its own.
  ::setenv("NCCL_RAS_ENABLE", "0", 1);
  const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = timeout;
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, size, options);
}

}  // namespace hone::parallel
