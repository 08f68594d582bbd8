// Transfers straight to and from a server's bucket. Each returns false if the bucket cannot be
// reached or turns it down, and the caller then goes on through the server.
#pragma once

#include <stop_token>

#include "common/base/files.h"
#include "hone/v1/blob_service.pb.h"

namespace hone::rpc {

// Sends the blob's `parts`, a few at a time.
bool put_parts(const File& source, const v1::Blob& blob, const std::stop_token& stop);

// Appends to `partial` what it lacks of `size` bytes.
bool get_rest(const std::string& url, const File& partial, std::int64_t size,
              const std::stop_token& stop);

}  // namespace hone::rpc
