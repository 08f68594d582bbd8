#include "server/service/api.h"
#include "server/service/blob_access.h"

namespace hone::server {
namespace {

std::string hash_in(const std::string& name) {
  const std::string_view prefix = "blobs/";
  if (!name.starts_with(prefix)) refuse("'{}' is not the name of a blob, blobs/{{sha256}}", name);
  return name.substr(prefix.size());
}

}  // namespace

v1::Blob answer(const Call& call, const v1::GetBlobRequest& request) {
  return BlobAccess(call.server, call.caller, request.lease_id()).status(hash_in(request.name()));
}

v1::Blob answer(const Call& call, const v1::WriteBlobRequest& request) {
  call.require_present();
  return BlobAccess(call.server, call.caller, request.lease_id())
      .write(hash_in(request.name()), request.size_bytes(), request.offset(), request.data());
}

void answer(const Call& call, const v1::ReadBlobRequest& request,
            const Send<v1::ReadBlobResponse>& send) {
  const Chunks next = BlobAccess(call.server, call.caller, request.lease_id())
                          .read(hash_in(request.name()), request.offset());
  while (std::optional<std::string> bytes = next()) {
    call.require_present();
    v1::ReadBlobResponse chunk;
    chunk.set_data(*std::move(bytes));
    send(chunk);
  }
}

}  // namespace hone::server
