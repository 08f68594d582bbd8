#include "common/base/error.h"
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
  BlobService(Authorizer& authorizer, ServerState& server)
      : authorizer_(authorizer), server_(server) {}

  Status GetBlob(ServerContext* context, const v1::GetBlobRequest* request,
                 v1::Blob* blob) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      *blob = BlobAccess(server_, caller, request->lease_id()).status(hash_in(request->name()));
    });
  }

  Status WriteBlob(ServerContext* context, grpc::ServerReader<v1::WriteBlobRequest>* stream,
                   v1::Blob* blob) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      for (v1::WriteBlobRequest chunk; !blob->complete() && stream->Read(&chunk);) {
        authorizer_.require_present(context, caller);
        *blob = BlobAccess(server_, caller, chunk.lease_id())
                    .write(hash_in(chunk.name()), chunk.size_bytes(), chunk.offset(), chunk.data());
      }
    });
  }

  Status ReadBlob(ServerContext* context, const v1::ReadBlobRequest* request,
                  grpc::ServerWriter<v1::ReadBlobResponse>* stream) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      const auto send = [&](std::string bytes) {
        authorizer_.require_present(context, caller);
        v1::ReadBlobResponse chunk;
        chunk.set_data(std::move(bytes));
        if (!stream->Write(chunk)) fail(Code::kCancelled, "the stream was closed");
      };
      BlobAccess(server_, caller, request->lease_id())
          .read(hash_in(request->name()), request->offset(), send);
    });
  }

 private:
  Authorizer& authorizer_;
  ServerState& server_;
};

}  // namespace

std::unique_ptr<grpc::Service> make_blob_service(Authorizer& authorizer, ServerState& server) {
  return std::make_unique<BlobService>(authorizer, server);
}

}  // namespace hone::server
