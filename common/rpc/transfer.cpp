#include "common/rpc/transfer.h"

#include "common/base/hash.h"
#include "common/base/limits.h"
#include "common/rpc/signed_urls.h"

namespace hone::rpc {

namespace {

// The part from an earlier transfer may be what a power cut left of it. A failed check discards it,
// so only a second failure is about the file itself.
template <class Transfer>
auto with_a_fresh_try(const Transfer& transfer) {
  try {
    return transfer();
  } catch (const Error& error) {
    if (error.code() != Code::kDataLoss) throw;
    return transfer();
  }
}

}  // namespace

Transfers::Transfers(Connection connection, std::string lease_id)
    : connection_(std::move(connection)), lease_id_(std::move(lease_id)) {}

bool Transfers::tries_bucket() const { return Clock::now() >= bucket_rests_until_->load(); }

// Behind a firewall, each try would cost a timeout.
void Transfers::rest_bucket() const {
  *bucket_rests_until_ = Clock::now() + std::chrono::minutes(1);
}

bool Transfers::upload(const fs::path& local, const v1::File& file,
                       const std::stop_token& stop) const {
  return with_a_fresh_try([&] { return send_rest(local, file, stop); });
}

v1::Blob Transfers::send_parts(const fs::path& local, const v1::File& file, bool& has_sent,
                               const std::stop_token& stop) const {
  v1::GetBlobRequest query;
  query.set_name("blobs/" + file.sha256());
  query.set_lease_id(lease_id_);
  for (std::int64_t before = -1;;) {
    query.set_size_bytes(tries_bucket() ? file.size_bytes() : 0);
    v1::Blob blob = connection_.call(&v1::BlobService::Stub::GetBlob, query, stop);
    has_sent |= !blob.complete();
    if (blob.parts().empty()) return blob;
    const bool is_stuck = std::exchange(before, blob.received_bytes()) == blob.received_bytes();
    if (is_stuck || !put_parts(File::for_reading(local), blob, stop)) rest_bucket();
  }
}

bool Transfers::send_rest(const fs::path& local, const v1::File& file,
                          const std::stop_token& stop) const {
  bool sent = false;
  std::int64_t received = -1;
  const auto run = [&](Connection::Attempt& attempt) {
    v1::Blob blob = send_parts(local, file, sent, stop);
    if (blob.complete()) return grpc::Status::OK;
    if (std::exchange(received, blob.received_bytes()) < blob.received_bytes())
      attempt.progressed();
    const File source = File::for_reading(local);
    v1::WriteBlobRequest chunk;
    chunk.set_name(blob.name());
    chunk.set_lease_id(lease_id_);
    chunk.set_size_bytes(file.size_bytes());
    chunk.set_offset(std::min(blob.received_bytes(), file.size_bytes()));
    auto& stub = attempt.stubs.get<v1::BlobService::Stub>();
    const auto writer = stub.WriteBlob(&attempt.context, &blob);
    do {
      chunk.set_data(source.read(
          chunk.offset(), std::min(limits::kChunkBytes, file.size_bytes() - chunk.offset())));
      if (!writer->Write(chunk)) break;
      chunk.set_offset(chunk.offset() + std::ssize(chunk.data()));
    } while (!chunk.data().empty() && chunk.offset() < file.size_bytes());
    writer->WritesDone();

    grpc::Status status = writer->Finish();
    if (status.error_code() == grpc::DATA_LOSS || (status.ok() && !blob.complete())) {
      fail(Code::kDataLoss, "{} changed while it was being uploaded", local.string());
    }
    return status;
  };
  connection_.repeat(run, stop);
  return sent;
}

void Transfers::download(const v1::File& file, const fs::path& local,
                         const std::stop_token& stop) const {
  if (!is_sha256(file.sha256())) refuse("'{}' is not a SHA-256", file.sha256());
  const fs::path partial = local.parent_path() / ("." + file.sha256() + ".partial");
  bool is_first_try = true;
  with_a_fresh_try([&] {
    // Only the server can tell that its copy is damaged, and set it aside.
    fetch_rest(file, File::for_writing(partial), std::exchange(is_first_try, false), stop);
    if (sha256_of_file(partial, stop) == file.sha256()) return;
    fs::remove(partial);
    fail(Code::kDataLoss, "{} does not have its recorded hash", file.path());
  });
  rename_durably(partial, local);
}

void Transfers::fetch_rest(const v1::File& file, const File& partial, bool takes_url,
                           const std::stop_token& stop) const {
  std::string url;
  const auto run = [&](Connection::Attempt& attempt) {
    v1::ReadBlobRequest request;
    request.set_name("blobs/" + file.sha256());
    request.set_lease_id(lease_id_);
    request.set_offset(partial.size());
    request.set_takes_url(takes_url && tries_bucket());
    url.clear();
    auto& stub = attempt.stubs.get<v1::BlobService::Stub>();
    const auto reader = stub.ReadBlob(&attempt.context, request);
    for (v1::ReadBlobResponse chunk; reader->Read(&chunk); attempt.progressed()) {
      partial.append(chunk.data());
      url = chunk.url();
    }
    grpc::Status status = reader->Finish();
    if (status.error_code() != grpc::DATA_LOSS) return status;
    fs::remove(partial.path());
    fail(Code::kDataLoss, "{}: {}", file.path(), status.error_message());
  };
  for (;;) {
    connection_.repeat(run, stop);
    const std::int64_t before = partial.size();
    if (url.empty() || get_rest(url, partial, file.size_bytes(), stop)) return;
    if (partial.size() == before) rest_bucket();
  }
}

}  // namespace hone::rpc
