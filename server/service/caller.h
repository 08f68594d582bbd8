#pragma once

#include "hone/v1/access_service.pb.h"
#include "server/store/store.h"

namespace hone::server {

// The token that a call came with. On an open server it is empty, and may do everything.
using Caller = v1::Token;

inline bool sees_every_job(const Caller& caller) { return caller.role() != v1::Token::USER; }

inline bool may_see(const Caller& caller, const std::string& owner) {
  return sees_every_job(caller) || caller.user() == owner;
}

inline bool may_read(const Caller& caller, const v1::Job& job) {
  return may_see(caller, job.owner()) || std::ranges::count(job.readers(), caller.user()) > 0;
}

// Whether a caller that names no lease may read the blob, and give it to a job.
inline bool may_use(const Caller& caller, const std::string& sha256, BlobReferences& references) {
  return references.has({caller.user()}, sha256) ||
         references.lends(sha256,
                          sees_every_job(caller) ? std::nullopt : std::optional(caller.user()));
}

}  // namespace hone::server
