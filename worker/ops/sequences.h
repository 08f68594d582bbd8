// Where the sequences of a flat batch lie, and the way between its tokens and theirs when they
// share prefixes.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "worker/ops/autograd.h"

namespace hone::ops {

struct Padding;

// Each sequence takes some of its first keys over from the one before it, and only the rest are its
// queries. So a token is one row of the batch, however many sequences have it. A path is the whole
// of a sequence. The tables are int32 on the device.
struct PrefixTree {
  // The row of each token of each path.
  Tensor path_rows;
  // For each row: the first sequence that has it, how many do, and its place in that first path,
  // counted as `path_rows` is.
  Tensor owners;
  Tensor readers;
  Tensor own_places;
};

// Under a causal mask, a sequence's queries are the last of its keys.
struct Sequences {
  // The queries of the sequences follow each other without gaps.
  std::vector<std::int64_t> query_lengths;
  std::vector<std::int64_t> key_lengths;
  // Their running totals from 0, as int32 on the device.
  Tensor query_bounds;
  Tensor key_bounds;
  std::optional<PrefixTree> tree;
  // Made by the first block that pads, for all the others.
  mutable std::shared_ptr<const Padding> padding;

  // Makes them a tree by their lengths, with one copy to the device that does not wait.
  void share_prefixes(at::Device device);
};

// From the batch's rows to those of the paths, and the sum back again. Each is the other's backward
// pass, and autograd sees neither. Without a tree, they change nothing.
Tensor gather_paths(const Tensor& x, const Sequences& sequences);
Tensor sum_over_paths(const KernelPlan& plan, const Tensor& x, const Sequences& sequences);

// `gather_paths` for autograd.
Tensor along_paths(const KernelPlan& plan, const Tensor& x, const Sequences& sequences);

}  // namespace hone::ops
