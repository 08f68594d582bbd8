#include "common/rpc/transfer.h"

#include "common/base/hash.h"
#include "common/base/limits.h"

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
    : connection_(std::move(connection)),
      lease_id_(std::move(lease_id)),
      stub_(v1::BlobService::NewStub(connection_.channel())) {}

bool Transfers::upload(const fs::path& local, const v1::File& file,
                       const std::stop_token& stop) const {
  return with_a_fresh_try([&] { return send_rest(local, file, stop); });
}

bool Transfers::send_rest(const fs::path& local, const v1::File& file,
                          const std::stop_token& stop) const {
  v1::GetBlobRequest query;
  query.set_name("blobs/" + file.sha256());
  query.set_lease_id(lease_id_);
  bool sent = false;
  const auto attempt = [&](grpc::ClientContext& context, const auto& progressed) {
    v1::Blob blob = connection_.call(*stub_, &v1::BlobService::Stub::GetBlob, query, stop);
    if (blob.complete()) return grpc::Status::OK;
    progressed();
    sent = true;

    const File source = File::for_reading(local);
    v1::WriteBlobRequest chunk;
    chunk.set_name(query.name());
    chunk.set_lease_id(lease_id_);
    chunk.set_size_bytes(file.size_bytes());
    chunk.set_offset(std::min(blob.received_bytes(), file.size_bytes()));
    const auto writer = stub_->WriteBlob(&context, &blob);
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
  connection_.repeat(attempt, stop);
  return sent;
}

void Transfers::download(const v1::File& file, const fs::path& local,
                         const std::stop_token& stop) const {
  if (!is_sha256(file.sha256())) refuse("'{}' is not a SHA-256", file.sha256());
  const fs::path partial = local.parent_path() / ("." + file.sha256() + ".partial");
  with_a_fresh_try([&] {
    fetch_rest(file, File::for_writing(partial), stop);
    if (sha256_of_file(partial, stop) == file.sha256()) return;
    fs::remove(partial);
    fail(Code::kDataLoss, "{} does not have its recorded hash", file.path());
  });
  rename_durably(partial, local);
}

void Transfers::fetch_rest(const v1::File& file, const File& partial,
                           const std::stop_token& stop) const {
  const auto attempt = [&](grpc::ClientContext& context, const auto& progressed) {
    v1::ReadBlobRequest request;
    request.set_name("blobs/" + file.sha256());
    request.set_lease_id(lease_id_);
    request.set_offset(partial.size());
    const auto reader = stub_->ReadBlob(&context, request);
    for (v1::ReadBlobResponse chunk; reader->Read(&chunk); progressed()) {
      partial.append(chunk.data());
    }
    grpc::Status status = reader->Finish();
    if (status.error_code() != grpc::DATA_LOSS) return status;
    fs::remove(partial.path());
    fail(Code::kDataLoss, "{}: {}", file.path(), status.error_message());
  };
  connection_.repeat(attempt, stop);
}

}  // namespace hone::rpc
