#include "worker/parallel/tensor_writer.h"

#include <numeric>

#include "common/base/json.h"
#include "worker/ops/off_device.h"

namespace hone::parallel {
namespace {

// In each round, a rank gets at most one tensor.
struct Writers {
  std::vector<int> ranks;
  std::size_t per_round;
};

// A round's largest tensors go to the ranks that have had the least.
Writers assign_writers(const std::vector<TensorHeader>& headers, int writers) {
  Writers result{std::vector<int>(headers.size()), static_cast<std::size_t>(writers)};
  std::vector<std::int64_t> bytes(writers);
  std::vector<int> ranks(writers);
  std::iota(ranks.begin(), ranks.end(), 0);
  for (std::size_t first = 0; first < headers.size(); first += writers) {
    std::vector<std::size_t> round(std::min(result.per_round, headers.size() - first));
    std::iota(round.begin(), round.end(), first);
    std::ranges::stable_sort(round, std::greater(),
                             [&](std::size_t index) { return headers[index].size_bytes(); });
    std::ranges::stable_sort(ranks, {}, [&](int rank) { return bytes[rank]; });
    for (auto rank = ranks.begin(); const std::size_t index : round) {
      result.ranks[index] = *rank;
      bytes[*rank++] += headers[index].size_bytes();
    }
  }
  return result;
}

class Collector {
 public:
  Collector(const Group& group, const models::TensorShards& shards, const Writers& writers)
      : group_(group), shards_(shards), writers_(writers) {
    Json own = Json::array();
    for (const models::TensorShard& shard : shards) own.push_back(shard.values.nbytes());
    for (const std::string& text : group.exchange(own.dump())) sizes_.push_back(Json::parse(text));
  }

  // Of this rank's own tensors, in their order.
  Tensor whole(std::size_t index) {
    const models::TensorShard& shard = shards_[index];
    if (group_.size() == 1) return shard.shaped(shard.values.cpu());
    Tensor bytes;
    while (next_ <= index) bytes = run_round();
    // Where every rank has all of it, the first's counts.
    return shard.shaped(bytes.view(shard.values.scalar_type()).narrow(0, 0, shard.whole_count()));
  }

  void serve_the_others() {
    while (group_.size() > 1 && next_ < shards_.size()) run_round();
  }

 private:
  Tensor run_round() {
    ops::Tensors to_each(group_.size(), at::empty({0}, at::kByte));
    std::vector<std::int64_t> from_each(group_.size());
    for (const std::size_t end = std::min(next_ + writers_.per_round, shards_.size()); next_ < end;
         ++next_) {
      const int rank = writers_.ranks[next_];
      to_each[rank] = shards_[next_].values.cpu().view(at::kByte);
      for (int other = 0; rank == group_.rank() && other < group_.size(); ++other)
        from_each[other] = sizes_[other][next_];
    }
    return group_.swap_bytes(to_each, from_each);
  }

  const Group& group_;
  const models::TensorShards& shards_;
  const Writers& writers_;
  // The bytes that each rank has of each tensor.
  std::vector<std::vector<std::int64_t>> sizes_;
  std::size_t next_ = 0;
};

}  // namespace

void write_together(const Group& group, const fs::path& folder, const TensorSet& tensors) {
  const ops::OffDevice on_the_host;
  std::vector<TensorHeader> headers;
  std::vector<at::ScalarType> dtypes;
  const auto add = [&](const std::string& name, const std::vector<std::int64_t>& shape,
                       at::ScalarType dtype) {
    headers.push_back({name, models::stored_name(dtype), shape});
    dtypes.push_back(dtype);
  };
  for (const models::TensorShard& shard : tensors.shards)
    add(shard.name, shard.shape, tensors.dtype.value_or(shard.values.scalar_type()));
  for (const UndividedTensor& tensor : tensors.undivided)
    add(tensor.name, tensor.shape, tensor.dtype);

  const Writers writers = assign_writers(headers, tensors.max_shard_bytes ? group.size() : 1);
  Collector collector(group, tensors.shards, writers);
  Tensor held;
  const auto bytes_at = [&](std::size_t index) {
    held.reset();
    const bool is_shard = index < tensors.shards.size();
    if (!is_shard) collector.serve_the_others();
    held =
        is_shard ? collector.whole(index) : tensors.undivided[index - tensors.shards.size()].read();
    held = held.to(dtypes[index]).contiguous();
    const bool is_checked =
        is_shard || !tensors.undivided[index - tensors.shards.size()].may_be_infinite;
    if (is_checked && !models::is_finite(held))
      fail(Code::kFailedPrecondition, "training has diverged: {} is not finite",
           headers[index].name);
    return models::bytes_in(held);
  };
  write_tensors(folder, tensors.stem, headers, tensors.max_shard_bytes.value_or(INT64_MAX),
                bytes_at, {writers.ranks, group.rank()});
  collector.serve_the_others();
}

}  // namespace hone::parallel
