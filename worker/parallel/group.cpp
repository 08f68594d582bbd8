#include "worker/parallel/group.h"

#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "common/base/error.h"

namespace hone::parallel {
namespace {

using namespace std::chrono_literals;

// A rank that fails tells the server why, which then ends them all. The others only know that it
// has gone, and so give it time to speak first.
constexpr auto kTimeForTheCause = 5s;

Wait begin(const std::function<c10::intrusive_ptr<c10d::Work>()>& start) {
  c10::intrusive_ptr<c10d::Work> work;
  among_ranks([&] { work = start(); });
  return [work] { among_ranks([&] { work->wait(); }); };
}

// Autograd must not take the return of weights for a change to them.
Tensor bytes_of(const Tensor& values) { return values.variable_data().view(at::kByte); }

}  // namespace

void among_ranks(const std::function<void()>& talk) {
  try {
    talk();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception& error) {
    std::this_thread::sleep_for(kTimeForTheCause);
    const std::string_view text = error.what();
    fail(Code::kInternal, "a rank lost touch with the others: {}", text.substr(0, text.find('\n')));
  }
}

int Group::rank() const { return backend_ ? backend_->getRank() : 0; }
int Group::size() const { return backend_ ? backend_->getSize() : 1; }

Wait Group::sum(const Tensor& values) const {
  if (!backend_) return [] {};
  return begin([&] {
    ops::Tensors tensors = {values};
    return backend_->allreduce(tensors);
  });
}

Wait Group::sum_into_shares(const Tensor& share, const Tensor& whole) const {
  return begin(
      [&, to = share, from = whole]() mutable { return backend_->_reduce_scatter_base(to, from); });
}

Wait Group::gather(const Tensor& whole, const Tensor& share) const {
  return begin([&, to = bytes_of(whole), from = bytes_of(share)]() mutable {
    return backend_->_allgather_base(to, from);
  });
}

bool Group::any(bool own) const {
  if (size() == 1) return own;
  const Tensor count = at::full({1}, own ? 1 : 0, at::kInt);
  sum(count)();
  return count.item<int>() > 0;
}

std::vector<std::string> Group::exchange(const std::string& own) const {
  if (size() == 1) return {own};
  const Tensor lengths = at::empty({size()}, at::kLong);
  gather(lengths, at::full({1}, std::ssize(own), at::kLong))();
  const std::vector sizes(lengths.const_data_ptr<std::int64_t>(),
                          lengths.const_data_ptr<std::int64_t>() + size());
  const Tensor text = at::empty({std::ssize(own)}, at::kByte);
  std::ranges::copy(own, static_cast<char*>(text.data_ptr()));
  std::vector<std::string> texts;
  for (const Tensor& bytes : swap_bytes(ops::Tensors(size(), text), sizes).split_with_sizes(sizes))
    texts.emplace_back(
        std::string_view(static_cast<const char*>(bytes.const_data_ptr()), bytes.numel()));
  return texts;
}

Tensor Group::swap_bytes(const ops::Tensors& to_each,
                         std::vector<std::int64_t> sizes_from_each) const {
  std::vector<std::int64_t> sizes;
  for (const Tensor& bytes : to_each) sizes.push_back(bytes.numel());
  Tensor sent = at::cat(to_each);
  Tensor received = at::empty({c10::sum_integers(sizes_from_each)}, at::kByte);
  begin([&] { return backend_->alltoall_base(received, sent, sizes_from_each, sizes); })();
  return received;
}

}  // namespace hone::parallel
