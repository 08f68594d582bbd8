// A lease names a worker and a device for each rank of its job. The lease of a preparation has one
// rank, without a device.
#pragma once

#include <vector>

#include "hone/internal/record.pb.h"

namespace hone::server {

using internal::RankAssignment;

// By rank; none without a lease.
inline std::vector<RankAssignment> rank_assignments_of(const internal::JobRecord& record) {
  if (record.lease_id().empty()) return {};
  RankAssignment first;
  first.set_worker(record.job().worker());
  first.set_device(record.device());
  first.set_claim_id(record.claim_id());
  first.set_lease_holder(record.lease_holder());
  first.set_lease_events(record.lease_events());
  std::vector<RankAssignment> assignments = {first};
  assignments.insert(assignments.end(), record.replicas().begin(), record.replicas().end());
  return assignments;
}

}  // namespace hone::server
