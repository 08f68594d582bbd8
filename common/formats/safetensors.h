// The safetensors format, sharded or not, without any tensor library.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/files.h"

namespace hone {

struct TensorHeader {
  std::string name;
  // The format's own name, such as F32 or BF16.
  std::string dtype;
  std::vector<std::int64_t> shape;

  std::int64_t size_bytes() const;
  // Each refuses the tensor by its name.
  void check_shape(std::span<const std::int64_t> wanted) const;
  void check_is_floating_point() const;
};

struct StoredTensor : TensorHeader {
  // From its first value to its last. Not aligned; valid while its file is mapped.
  std::string_view bytes;
  // In values; empty if they lie in order.
  std::vector<std::int64_t> strides;
};
using StoredTensors = std::map<std::string, StoredTensor>;

// Refuses a file that is cut short or inconsistent.
StoredTensors read_safetensors(std::string_view bytes);

// For ranks that each write their own shards of one set of tensors.
struct Writers {
  // Of each tensor; empty if all are the first's. That one also writes the index.
  std::vector<int> ranks;
  int own_rank = 0;
};

// Writes tensors as save_pretrained does, with an index if they need several shards. `bytes_at` is
// asked for one tensor at a time, by its place in `headers`; its answer must last until the next.
void write_tensors(const fs::path& folder, const std::string& stem,
                   const std::vector<TensorHeader>& headers, std::int64_t max_shard_bytes,
                   const std::function<std::string_view(std::size_t)>& bytes_at,
                   const Writers& writers = {});

}  // namespace hone
