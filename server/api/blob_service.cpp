#include "common/error.h"
#include "hone/v1/blob_service.grpc.pb.h"
#include "server/api/services.h"
#include "server/blob_access.h"

namespace hone::server {
namespace {

using grpc::ServerContext;
using grpc::Status;

std::string hash_in(const std::string& name) {
  const std::string_view prefix = "blobs/";
  if (!name.starts_with(prefix)) refuse("'{}' is not the name of a blob, blobs/{{sha256}}", name);
  return name.substr(prefix.size());
}

class BlobService final : public v1::BlobService::Service {
 public:
  BlobService(Gate& gate, Ledger& ledger) : gate_(gate), ledger_(ledger) {}

  Status GetBlob(ServerContext* context, const v1::GetBlobRequest* request,
                 v1::Blob* blob) override {
    return gate_.serve(context, __func__, [&](const Caller& caller) {
      *blob = BlobAccess(ledger_, caller, request->lease_id()).status(hash_in(request->name()));
    });
  }

  Status WriteBlob(ServerContext* context, grpc::ServerReader<v1::WriteBlobRequest>* stream,
                   v1::Blob* blob) override {
    return gate_.serve(context, __func__, [&](const Caller& caller) {
      for (v1::WriteBlobRequest chunk; !blob->complete() && stream->Read(&chunk);) {
        gate_.require_present(context, caller);
        *blob = BlobAccess(ledger_, caller, chunk.lease_id())
                    .write(hash_in(chunk.name()), chunk.size_bytes(), chunk.offset(), chunk.data());
      }
    });
  }

  Status ReadBlob(ServerContext* context, const v1::ReadBlobRequest* request,
                  grpc::ServerWriter<v1::ReadBlobResponse>* stream) override {
    return gate_.serve(context, __func__, [&](const Caller& caller) {
      const auto send = [&](std::string bytes) {
        gate_.require_present(context, caller);
        v1::ReadBlobResponse chunk;
        chunk.set_data(std::move(bytes));
        if (!stream->Write(chunk)) fail(Code::kCancelled, "the stream was closed");
      };
      BlobAccess(ledger_, caller, request->lease_id())
          .read(hash_in(request->name()), request->offset(), send);
    });
  }

 private:
  Gate& gate_;
  Ledger& ledger_;
};

}  // namespace

std::unique_ptr<grpc::Service> make_blob_service(Gate& gate, Ledger& ledger) {
  return std::make_unique<BlobService>(gate, ledger);
}

}  // namespace hone::server
