#pragma once

#include <memory>
#include <string>
#include <vector>

#include "worker/ops/autograd.h"

namespace c10d {
class Backend;
}

namespace hone::parallel {

using at::Tensor;

// Returns once a collective is done, or on a GPU once later work on the device will follow it.
using Wait = std::function<void()>;

// The collectives of c10d among all of a job's ranks, which must call them in one order. One thread
// at a time may use a group. Losing a rank is an Error.
class Group {
 public:
  // Of a rank that is alone, and so has nothing to wait for.
  Group() = default;
  explicit Group(std::shared_ptr<c10d::Backend> backend) : backend_(std::move(backend)) {}

  int rank() const;
  int size() const;

  // These three begin at once. Their tensors are flat, and `share` may lie within `whole`.
  Wait sum(const Tensor& values) const;
  Wait sum_into_shares(const Tensor& share, const Tensor& whole) const;
  Wait gather(const Tensor& whole, const Tensor& share) const;

  // The rest are only for a group on the host. This gives each rank's text, by rank.
  std::vector<std::string> exchange(const std::string& own) const;
  bool any(bool own) const;
  void barrier() const { any(false); }
  // Sends each rank its tensor of bytes, and returns what all have sent this one, in a row.
  Tensor swap_bytes(const ops::Tensors& to_each, std::vector<std::int64_t> sizes_from_each) const;

 private:
  std::shared_ptr<c10d::Backend> backend_;
};

// Runs something that talks to other ranks, and turns its failure into an Error.
void among_ranks(const std::function<void()>& talk);

}  // namespace hone::parallel
