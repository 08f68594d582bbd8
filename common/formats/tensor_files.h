// A folder's weights, in either format and in any number of shards.
#pragma once

#include "common/formats/safetensors.h"

namespace hone {

// The files at which the tensors `stem` may begin, in the order in which transformers looks for
// them: one file or an index, of safetensors or of torch's format. A config may name another.
std::vector<std::string> weight_entry_names(const fs::path& folder, const std::string& stem);

// The files that hold those tensors: the first entry that `folder` has, or the shards that it
// lists. If it has none, the first is named.
std::vector<std::string> shard_names(const fs::path& folder, const std::string& stem);

// Maps those files. Refuses one that is missing, cut short or inconsistent.
class TensorFiles {
 public:
  TensorFiles(const fs::path& folder, const std::string& stem);
  const StoredTensors& tensors() const { return tensors_; }
  // The first file's name, for messages.
  const std::string& source() const { return source_; }
  // Of the files' places on the disk, sizes and times of change.
  const std::string& identity() const { return identity_; }
  // As MappedFile's.
  void release() const;

 private:
  void add_file(const fs::path& path);

  std::string source_;
  std::string identity_;
  std::vector<MappedFile> files_;
  StoredTensors tensors_;
};

}  // namespace hone
