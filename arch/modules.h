// A model's weights by name and size, for what has no LibTorch to build it with.
#pragma once

#include <string>
#include <vector>

#include "arch/architecture.h"
#include "hone/v1/job_spec.pb.h"

namespace hone::arch {

// One of transformers' modules. A tied head is listed, but has no values of its own.
struct ModuleShape {
  enum class Role { kEmbedding, kNorm, kLinear, kHead, kOther };
  // What a linear layer reads.
  enum class Input { kItsOwn, kAsTheLast, kEncoderOutput };

  std::string path;
  Role role;
  std::int64_t rows;
  // 0 for a vector.
  std::int64_t columns = 0;
  bool has_bias = false;
  Input input = Input::kItsOwn;
  // 0 outside the blocks, and from 1 within them; the encoder's come first.
  std::size_t block = 0;
  // A tower's blocks count by themselves.
  Component component = Component::kLanguage;
  // It is in the files, but nothing runs it: the end of a tower.
  bool is_idle = false;
};

std::vector<ModuleShape> modules_of(const ModelConfig& config);

// Whether a job without an adapter trains the component.
bool is_trained_whole(const v1::JobSpec& spec, Component component);

// Those that can be trained.
std::int64_t parameter_count(const ModelConfig& config);

}  // namespace hone::arch
