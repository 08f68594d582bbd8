#include "worker/ops/sequences.h"

#include "worker/kernels/prefix_tree.h"
#include "worker/ops/dispatch.h"
#include "worker/ops/transfer.h"

namespace hone::ops {

void Sequences::share_prefixes(at::Device device) {
  using Table = std::vector<std::int32_t>;
  Table path;
  Table path_rows;
  Table path_bounds = {0};
  Table owners;
  Table readers;
  Table own_places;
  for (std::int32_t sequence = 0; sequence < std::ssize(key_lengths); ++sequence) {
    const std::int64_t shared = key_lengths[sequence] - query_lengths[sequence];
    TORCH_CHECK(shared <= std::ssize(path), "a sequence shares more than the one before it has");
    path.resize(shared);
    for (const std::int32_t row : path) ++readers[row];
    while (std::ssize(path) < key_lengths[sequence]) {
      own_places.push_back(static_cast<std::int32_t>(path_rows.size() + path.size()));
      path.push_back(static_cast<std::int32_t>(owners.size()));
      owners.push_back(sequence);
      readers.push_back(1);
    }
    path_rows.insert(path_rows.end(), path.begin(), path.end());
    path_bounds.push_back(static_cast<std::int32_t>(path_rows.size()));
  }
  const Tensors sent = send_together({path_bounds, path_rows, owners, readers, own_places}, device);
  key_bounds = sent[0];
  tree = {sent[1], sent[2], sent[3], sent[4]};
}

Tensor gather_paths(const Tensor& x, const Sequences& sequences) {
  return sequences.tree ? x.detach().index_select(0, sequences.tree->path_rows) : x;
}

Tensor sum_over_paths(const KernelPlan& plan, const Tensor& x, const Sequences& sequences) {
  if (!sequences.tree) return x;
  const PrefixTree& tree = *sequences.tree;
  std::vector<std::int64_t> shape = x.sizes().vec();
  shape.front() = tree.owners.size(0);
  if (!takes(plan, Kernel::kSharedPrefixes, x)) {
    return x.new_zeros(shape, at::kFloat)
        .index_add_(0, tree.path_rows, x.to(at::kFloat))
        .to(x.scalar_type());
  }
  const Tensor rows = x.contiguous();
  Tensor sums = x.new_empty(shape);
  launch(kernels::SumOverPaths{.element = element_of(x),
                               .tokens = shape.front(),
                               .width = static_cast<int>(x.numel() / x.size(0)),
                               .path_bounds = sequences.key_bounds.data_ptr<std::int32_t>(),
                               .owners = tree.owners.data_ptr<std::int32_t>(),
                               .readers = tree.readers.data_ptr<std::int32_t>(),
                               .own_places = tree.own_places.data_ptr<std::int32_t>(),
                               .along_paths = data_of(rows),
                               .sums = data_of(sums)},
         stream_of(x));
  return sums;
}

Tensor along_paths(const KernelPlan& plan, const Tensor& x, const Sequences& sequences) {
  if (!sequences.tree) return x;
  return record({x}, false, [&]() -> Recording {
    return {{gather_paths(x, sequences)},
            [=](const Tensors& d) { return Tensors{sum_over_paths(plan, d[0], sequences)}; }};
  })[0];
}

}  // namespace hone::ops
