// The safetensors format, sharded or not, without any tensor library.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/files.h"

namespace hone {

struct TensorHeader {
  std::string name;
  // The format's own name, such as F32 or BF16.
  std::string dtype;
  std::vector<std::int64_t> shape;

  std::int64_t size_bytes() const;
};

struct StoredTensor : TensorHeader {
  // Not aligned; valid while its TensorFiles lives.
  std::string_view bytes;
};

// The files that hold the tensors `stem` in `folder`: the shards that `stem.safetensors.index.json`
// lists if it is there, else `stem.safetensors`.
std::vector<std::string> shard_names(const fs::path& folder, const std::string& stem);

// Maps those files. Refuses one that is missing, cut short or inconsistent.
class TensorFiles {
 public:
  TensorFiles(const fs::path& folder, const std::string& stem);
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  // The first file's name, for messages.
  const std::string& source() const { return source_; }

  // Of the files' places on the disk, sizes and times of change.
  const std::string& identity() const { return identity_; }

 private:
  void add_file(const fs::path& path);

  std::string source_;
  std::string identity_;
  std::vector<MappedFile> files_;
  std::map<std::string, StoredTensor> tensors_;
};

// Writes tensors as save_pretrained does, with an index if they need several shards. `bytes_at` is
// asked for one tensor at a time, by its place in `headers`; its answer must last until the next.
void write_tensors(const fs::path& folder, const std::string& stem,
                   const std::vector<TensorHeader>& headers, std::int64_t max_shard_bytes,
                   const std::function<std::string_view(std::size_t)>& bytes_at);

}  // namespace hone
