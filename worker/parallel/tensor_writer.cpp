#include "worker/parallel/tensor_writer.h"

#include <numeric>

#include "common/json.h"
#include "worker/ops/off_device.h"

namespace hone::parallel {
namespace {

// In each round, a rank gets at most one tensor.
struct Deal {
  std::vector<int> ranks;
  std::size_t per_round;
};

// A round's largest tensors go to the ranks that have had the least.
Deal deal(const std::vector<TensorHeader>& headers, int writers) {
  Deal result{std::vector<int>(headers.size()), static_cast<std::size_t>(writers)};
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
  Collector(const Group& group, const models::Pieces& pieces, const Deal& deal)
      : group_(group), pieces_(pieces), deal_(deal) {
    Json own = Json::array();
    for (const models::Piece& piece : pieces) own.push_back(piece.values.nbytes());
    for (const std::string& text : group.exchange(own.dump())) sizes_.push_back(Json::parse(text));
  }

  // Of this rank's own tensors, in their order.
  Tensor whole(std::size_t index) {
    const models::Piece& piece = pieces_[index];
    if (group_.size() == 1) return piece.shaped(piece.values.cpu());
    Tensor bytes;
    while (next_ <= index) bytes = run_round();
    // Where every rank has all of it, the first's counts.
    return piece.shaped(bytes.view(piece.values.scalar_type()).narrow(0, 0, piece.whole_count()));
  }

  void serve_the_others() {
    while (group_.size() > 1 && next_ < pieces_.size()) run_round();
  }

 private:
  Tensor run_round() {
    ops::Tensors to_each(group_.size(), at::empty({0}, at::kByte));
    std::vector<std::int64_t> from_each(group_.size());
    for (const std::size_t end = std::min(next_ + deal_.per_round, pieces_.size()); next_ < end;
         ++next_) {
      const int rank = deal_.ranks[next_];
      to_each[rank] = pieces_[next_].values.cpu().view(at::kByte);
      for (int other = 0; rank == group_.rank() && other < group_.size(); ++other)
        from_each[other] = sizes_[other][next_];
    }
    return group_.swap_bytes(to_each, from_each);
  }

  const Group& group_;
  const models::Pieces& pieces_;
  const Deal& deal_;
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
  for (const models::Piece& piece : tensors.pieces)
    add(piece.name, piece.shape, tensors.dtype.value_or(piece.values.scalar_type()));
  for (const UndividedTensor& tensor : tensors.undivided)
    add(tensor.name, tensor.shape, tensor.dtype);

  const Deal dealt = deal(headers, tensors.max_shard_bytes ? group.size() : 1);
  Collector collector(group, tensors.pieces, dealt);
  Tensor held;
  const auto bytes_at = [&](std::size_t index) {
    held.reset();
    const bool is_piece = index < tensors.pieces.size();
    if (!is_piece) collector.serve_the_others();
    held =
        is_piece ? collector.whole(index) : tensors.undivided[index - tensors.pieces.size()].read();
    held = held.to(dtypes[index]).contiguous();
    if (!models::is_finite(held))
      fail(Code::kFailedPrecondition, "training has diverged: {} is not finite",
           headers[index].name);
    return models::bytes_in(held);
  };
  write_tensors(folder, tensors.stem, headers, tensors.max_shard_bytes.value_or(INT64_MAX),
                bytes_at, {dealt.ranks, group.rank()});
  collector.serve_the_others();
}

}  // namespace hone::parallel
