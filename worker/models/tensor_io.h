// Between safetensors files and tensors.
#pragma once

#include <string>
#include <vector>

#include "common/safetensors.h"
#include "worker/models/decoder.h"

namespace hone::models {

struct NamedTensor {
  std::string name;
  Tensor tensor;
};
using NamedTensors = std::vector<NamedTensor>;

// Fills the tensors from the files. Strict: a missing, surplus or misshapen one is refused. The
// files may also hold any of `known`, with the values that it has.
void load_tensors(const TensorFiles& files, const NamedTensors& targets,
                  const NamedTensors& known = {});

// Takes one tensor at a time off the device.
void save_tensors(const fs::path& folder, const std::string& stem, const NamedTensors& tensors,
                  at::ScalarType dtype, std::int64_t max_shard_bytes);

// The weights of a Hugging Face model folder.
class BaseWeights {
 public:
  explicit BaseWeights(const fs::path& folder) : files_(folder, "model") {}

  // Whether they hold a head that differs from the embeddings, whatever the config says.
  bool has_own_head() const;
  at::ScalarType dtype() const;
  // A hash of the start of every tensor: enough to tell models apart, without reading them whole.
  std::string fingerprint() const;
  // The same only for the same files on this machine, unchanged.
  std::string identity() const { return files_.identity() + fingerprint(); }
  // Fills all that no adapter added, or of that only what is trained. With `tied`, the embeddings
  // and the head stand in for each other.
  void load_into(const Decoder& model, bool tied, bool only_trained) const;

 private:
  TensorFiles files_;
};

}  // namespace hone::models
