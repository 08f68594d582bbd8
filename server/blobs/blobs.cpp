#include "server/blobs/blobs.h"

#include "common/base/error.h"
#include "common/base/limits.h"

namespace hone::server {

// Under a name like an upload's, what a crash leaves goes as those do.
Draft::Draft(const fs::path& folder)
    : file_(File::for_writing(folder / (random_id() + random_id()))) {}

Draft::~Draft() {
  std::error_code adopted;
  fs::remove(file_.path(), adopted);
}

void Draft::append(std::string_view bytes) {
  file_.write(size_, bytes);
  hash_.add(bytes);
  size_ += std::ssize(bytes);
}

std::string checked_hash(const std::string& sha256) {
  if (!is_sha256(sha256)) refuse("'{}' is not a SHA-256 in lower-case hexadecimal", sha256);
  return sha256;
}

void fail_with_gap(std::int64_t offset, std::int64_t received) {
  fail(Code::kFailedPrecondition, "a chunk starts at {}, but only {} bytes have been received",
       offset, received);
}

void fail_with_other_hash(const std::string& sha256) {
  fail(Code::kDataLoss, "the uploaded bytes do not have the hash {}", sha256);
}

void upload_all(Blobs& blobs, const Upload& upload, std::int64_t size,
                const std::function<Chunks(std::int64_t)>& open, const Blobs::Record& record) {
  std::int64_t offset = std::min(blobs.received_bytes(upload), size);
  const Chunks next = open(offset);
  const std::unique_ptr<Blobs::Writer> writer = blobs.open_upload(upload, size, record);
  for (;;) {
    const std::string bytes = next().value_or("");
    if (offset + std::ssize(bytes) > size) fail_with_other_hash(upload.sha256);
    if (writer->write(offset, bytes)) return;
    if (bytes.empty()) fail_with_other_hash(upload.sha256);
    offset += std::ssize(bytes);
  }
}

Chunks chunks_of_file(const fs::path& path, std::int64_t offset) {
  return [file = std::make_shared<File>(File::for_reading(path)), offset]() mutable {
    std::string chunk = file->read(offset, limits::kChunkBytes);
    offset += std::ssize(chunk);
    return chunk.empty() ? std::nullopt : std::optional(std::move(chunk));
  };
}

}  // namespace hone::server
