// A lease has a seat for each rank of its job. One for a preparation has a single seat, without a
// device.
#pragma once

#include <vector>

#include "hone/internal/record.pb.h"

namespace hone::server {

using internal::Seat;

// By rank; none without a lease.
inline std::vector<Seat> seats_of(const internal::JobRecord& record) {
  if (record.lease_id().empty()) return {};
  Seat first;
  first.set_worker(record.job().worker());
  first.set_device(record.device());
  first.set_claim_id(record.claim_id());
  first.set_lease_holder(record.lease_holder());
  first.set_lease_events(record.lease_events());
  std::vector<Seat> seats = {first};
  seats.insert(seats.end(), record.replicas().begin(), record.replicas().end());
  return seats;
}

}  // namespace hone::server
