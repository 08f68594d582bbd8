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
  return BlobAccess(call.server, call.caller, request.lease_id())
      .status(hash_in(request.name()), request.size_bytes());
}

v1::Blob answer(const Call& call, const std::function<bool(v1::WriteBlobRequest&)>& receive) {
  v1::WriteBlobRequest chunk;
  if (!receive(chunk)) return {};
  const std::string lease_id = chunk.lease_id();
  BlobAccess access(call.server, call.caller, lease_id);
  do {
    call.server.tokens.require_unrevoked(call.caller);
    if (chunk.lease_id() != lease_id) refuse("the chunks of a stream must name one lease");
    v1::Blob blob =
        access.write(hash_in(chunk.name()), chunk.size_bytes(), chunk.offset(), chunk.data());
    if (blob.complete()) return blob;
  } while (receive(chunk));
  return access.pause();
}

void answer(const Call& call, const v1::ReadBlobRequest& request,
            const Send<v1::ReadBlobResponse>& send) {
  const BlobAccess access(call.server, call.caller, request.lease_id());
  const std::string sha256 = hash_in(request.name());
  if (const auto url = request.takes_url() ? access.url_of(sha256) : std::nullopt) {
    v1::ReadBlobResponse only;
    only.set_url(*url);
    return send(only);
  }
  const Chunks next = access.read(sha256, request.offset());
  while (std::optional<std::string> bytes = next()) {
    call.require_present();
    v1::ReadBlobResponse chunk;
    chunk.set_data(*std::move(bytes));
    send(chunk);
  }
}

}  // namespace hone::server
