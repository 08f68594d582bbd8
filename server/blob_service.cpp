#include "common/rpc/transfer.h"
#include "server/services.h"

namespace hone::server {
namespace {

using grpc::ServerContext;
using grpc::Status;

std::string hash_in(const std::string& name) {
  const std::string_view prefix = "blobs/";
  if (!name.starts_with(prefix)) refuse("'{}' is not the name of a blob, blobs/{{sha256}}", name);
  return name.substr(prefix.size());
}

void describe(const std::string& name, const BlobStore::Status& status, v1::Blob& blob) {
  blob.set_name(name);
  blob.set_received_bytes(status.received_bytes);
  blob.set_complete(status.complete);
}

class BlobService final : public v1::BlobService::Service {
 public:
  explicit BlobService(BlobStore& blobs) : blobs_(blobs) {}

  Status GetBlob(ServerContext*, const v1::GetBlobRequest* request, v1::Blob* blob) override {
    return handle(
        [&] { describe(request->name(), blobs_.status(hash_in(request->name())), *blob); });
  }

  Status WriteBlob(ServerContext*, grpc::ServerReader<v1::WriteBlobRequest>* stream,
                   v1::Blob* blob) override {
    return handle([&] {
      for (v1::WriteBlobRequest chunk; !blob->complete() && stream->Read(&chunk);) {
        describe(
            chunk.name(),
            blobs_.write(hash_in(chunk.name()), chunk.size_bytes(), chunk.offset(), chunk.data()),
            *blob);
      }
    });
  }

  Status ReadBlob(ServerContext*, const v1::ReadBlobRequest* request,
                  grpc::ServerWriter<v1::ReadBlobResponse>* stream) override {
    return handle([&] {
      if (request->offset() < 0) refuse("the offset cannot be negative");
      const File file = blobs_.open(hash_in(request->name()));
      v1::ReadBlobResponse chunk;
      const std::int64_t size = file.size();
      for (std::int64_t offset = request->offset(); offset < size; offset += rpc::kChunkBytes) {
        chunk.set_data(file.read(offset, std::min(rpc::kChunkBytes, size - offset)));
        if (!stream->Write(chunk)) fail(Code::kCancelled, "the stream was closed");
      }
    });
  }

 private:
  BlobStore& blobs_;
};

}  // namespace

std::unique_ptr<grpc::Service> make_blob_service(BlobStore& blobs) {
  return std::make_unique<BlobService>(blobs);
}

}  // namespace hone::server
