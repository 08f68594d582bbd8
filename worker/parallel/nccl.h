#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace hone::parallel {

// Only in a build with CUDA. Its sockets are on the network interface that is named.
c10::intrusive_ptr<c10d::Backend> connect_nccl(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, int size, const std::string& interface,
                                               std::chrono::milliseconds timeout);

}  // namespace hone::parallel
