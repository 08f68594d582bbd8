// A folder's weights, in either format and in any number of shards.
#pragma once

#include "common/safetensors.h"

namespace hone {

// The name that torch's format has for the tensors `stem`, such as `pytorch_model.bin`.
std::string pickled_name(const std::string& stem);

// The files that hold the tensors `stem` in `folder`: the shards that an index lists, or one file.
// Safetensors goes before torch's format, and is named if there is neither.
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
