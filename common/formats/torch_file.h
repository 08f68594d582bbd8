// What torch.save writes of a state dict: a zip archive since torch 1.6, and a run of pickles
// before.
#pragma once

#include "common/formats/safetensors.h"

namespace hone {

// `bytes` is the content of the file at `path`. Refuses anything but a dictionary of tensors.
StoredTensors read_torch_file(const fs::path& path, std::string_view bytes);

}  // namespace hone
