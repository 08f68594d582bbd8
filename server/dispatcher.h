#pragma once

#include "server/ledger.h"

namespace hone::server {

// What one worker may do: take jobs, and work on those that it holds. Its arguments must outlive
// it.
class Dispatcher {
 public:
  Dispatcher(Ledger& ledger, const Caller& caller) : ledger_(ledger), caller_(caller) {}

  void announce(const v1::AnnounceWorkerRequest& request) const;
  // Does not wait; the response is empty if no job suits.
  v1::ClaimJobResponse claim(const v1::ClaimJobRequest& request) const;
  v1::ReportProgressResponse report(const v1::ReportProgressRequest& request) const;
  void finish(const v1::FinishLeaseRequest& request) const;

 private:
  Ledger& ledger_;
  const Caller& caller_;
};

// Throws Code::kAborted unless the job is there, and under that lease of the caller's. Every write
// of a worker passes this in its own transaction.
JobRecord require_lease(std::optional<JobRecord> record, const std::string& lease_id,
                        const Caller& caller);

// Takes back the jobs of silent workers and those that stand still, and asks jobs to make room for
// higher ones. To be called several times a second.
void supervise_leases(Ledger& ledger);

}  // namespace hone::server
