#pragma once

#include "client/client.h"

namespace hone::client {

// One archive with the images on this machine that a job's rows name; nothing if there are none. It
// leaves what is wrong with a row or an image to the preparation, which says where it is. The job
// has been resolved, and `inputs` are its other files.
std::optional<LocalInput> pack_local_images(const v1::Job& job,
                                            const std::vector<LocalInput>& inputs,
                                            const fs::path& prompts_file);

}  // namespace hone::client
