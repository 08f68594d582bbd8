#include "common/rpc/transfer.h"

#include "common/hash.h"

namespace hone::rpc {

v1::File describe_file(const fs::path& local, const std::string& path,
                       const std::stop_token& stop) {
  v1::File file;
  file.set_path(path);
  file.set_size_bytes(File::for_reading(local).size());
  file.set_sha256(sha256_of_file(local, stop));
  return file;
}

Transfers::Transfers(Connection connection)
    : connection_(std::move(connection)), stub_(v1::BlobService::NewStub(connection_.channel())) {}

bool Transfers::upload(const fs::path& local, const v1::File& file,
                       const std::stop_token& stop) const {
  v1::GetBlobRequest query;
  query.set_name("blobs/" + file.sha256());
  bool sent = false;
  const auto attempt = [&](grpc::ClientContext& context, const auto& progressed) {
    v1::Blob blob = connection_.call(*stub_, &v1::BlobService::Stub::GetBlob, query, stop);
    if (blob.complete()) return grpc::Status::OK;
    progressed();
    sent = true;

    const File source = File::for_reading(local);
    v1::WriteBlobRequest chunk;
    chunk.set_name(query.name());
    chunk.set_size_bytes(file.size_bytes());
    chunk.set_offset(std::min(blob.received_bytes(), file.size_bytes()));
    const auto writer = stub_->WriteBlob(&context, &blob);
    do {
      chunk.set_data(
          source.read(chunk.offset(), std::min(kChunkBytes, file.size_bytes() - chunk.offset())));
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
  const File partial = File::for_writing(local.parent_path() / ("." + file.sha256() + ".partial"));
  const auto attempt = [&](grpc::ClientContext& context, const auto& progressed) {
    v1::ReadBlobRequest request;
    request.set_name("blobs/" + file.sha256());
    request.set_offset(partial.size());
    const auto reader = stub_->ReadBlob(&context, request);
    for (v1::ReadBlobResponse chunk; reader->Read(&chunk); progressed())
      partial.append(chunk.data());
    return reader->Finish();
  };
  connection_.repeat(attempt, stop);

  if (sha256_of_file(partial.path(), stop) != file.sha256()) {
    fs::remove(partial.path());
    fail(Code::kDataLoss, "{} does not have its recorded hash; the server's copy may be damaged",
         file.path());
  }
  rename_durably(partial.path(), local);
}

}  // namespace hone::rpc
