#include "worker/model/weights/unit.h"

#include "worker/ops/dispatch.h"
#include "worker/ops/off_device.h"
#include "worker/ops/transfer.h"

namespace hone::models {
namespace {

enum class Kept { kAll, kAllWithARange, kOnlyARange };

Buffer make_buffer(std::int64_t size, const at::TensorOptions& options,
                   const ShardConfig& shard_config, Kept kept) {
  // Each rank's range then holds whole groups of an 8-bit optimizer.
  const std::int64_t multiple =
      shard_config.ranks > 1 ? std::int64_t{kernels::kCodeGroup} * shard_config.ranks : 1;
  size = (size + multiple - 1) / multiple * multiple;
  if (kept != Kept::kOnlyARange) {
    const Tensor whole = at::zeros({size}, options);
    return {whole, kept == Kept::kAll ? whole : shard_config.share_of(whole)};
  }
  Buffer buffer{at::empty({size}, options), at::zeros({size / shard_config.ranks}, options), true};
  buffer.let_go();
  return buffer;
}

}  // namespace

void Buffer::take_room() const {
  const at::Storage& storage = whole.storage();
  if (is_divided && !has_room())
    storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
}

// The storage keeps its size, so that views of it can still be made.
void Buffer::let_go() const {
  if (is_divided) whole.storage().set_data_ptr_noswap({nullptr, whole.device()});
}

void Unit::add_to_runs(const Run& next) {
  if (!runs.empty() && runs.back().decays == next.decays &&
      runs.back().relative_rate == next.relative_rate)
    runs.pop_back();
  runs.push_back(next);
}

void Unit::allocate(const Sizes& sizes, const at::TensorOptions& compute,
                    const ShardConfig& shard_config) {
  const auto divided_from = [&](int stage, Kept before) {
    return shard_config.stage >= stage ? Kept::kOnlyARange
           : shard_config.stage > 0    ? before
                                       : Kept::kAll;
  };
  if (!frozen.whole.defined()) {
    frozen = make_buffer(sizes.frozen, compute, shard_config, divided_from(3, Kept::kAll));
    packed = make_buffer(sizes.packed, compute.dtype(at::kByte), shard_config,
                         divided_from(3, Kept::kAll));
  }
  working =
      make_buffer(sizes.trained, compute, shard_config, divided_from(3, Kept::kAllWithARange));
  gradient = make_buffer(sizes.trained, compute.dtype(at::kFloat), shard_config,
                         divided_from(2, Kept::kAllWithARange));
  const std::int64_t count = working.share.numel();
  first = shard_config.stage > 0 ? shard_config.rank * count : 0;
  if (!shard_config.offloads) {
    own = {working.share.to(at::kFloat), working.share, gradient.share};
    return;
  }
  const ops::OffDevice on_the_host;
  const Tensor master = at::zeros({count});
  own = {master, master, ops::host_buffer({count}, at::kFloat, compute.device()).zero_()};
}

}  // namespace hone::models
