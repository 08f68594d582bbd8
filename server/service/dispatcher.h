#pragma once

#include "server/service/server_state.h"

namespace hone::server {

// What one worker may do: take jobs, and work on those that it holds. Its arguments must outlive
// it.
class Dispatcher {
 public:
  Dispatcher(ServerState& server, const Caller& caller) : server_(server), caller_(caller) {}

  void announce(const v1::AnnounceWorkerRequest& request) const;
  struct Claim {
    // Empty if no job suits.
    v1::ClaimJobResponse response;
    // The first job that does has several ranks. The device is held for it until enough are free,
    // and then all of them are granted at once.
    bool is_offered = false;
    bool is_drained = false;
  };
  // Does not wait.
  Claim claim(const v1::ClaimJobRequest& request) const;
  v1::ReportProgressResponse report(const v1::ReportProgressRequest& request) const;
  // Does not wait.
  v1::RequestScoresResponse request_scores(const v1::RequestScoresRequest& request) const;
  void finish(const v1::FinishLeaseRequest& request) const;

 private:
  void greet(const v1::Worker& worker, bool replace) const;
  // The job that an earlier call with this id was assigned a rank of.
  std::optional<JobRecord> find_granted(Tables& tables, const std::string& claim_id) const;
  bool suits(Tables& tables, const v1::ClaimJobRequest& request, const v1::Job& job) const;
  // The job that is to start now, and who runs each of its ranks.
  std::optional<JobRecord> find_next(Tables& tables, const v1::ClaimJobRequest& request,
                                     std::vector<RankAssignment>& assignments, Claim& claim) const;

  ServerState& server_;
  const Caller& caller_;
};

// Throws Code::kAborted unless the job is there, and under that lease with the caller as the worker
// of `rank`, or in any. Every write of a worker passes this in its own transaction.
JobRecord require_lease(std::optional<JobRecord> record, const std::string& lease_id,
                        const Caller& caller, std::optional<int> rank = {});

// Takes back the jobs of silent workers, and those that stand still. To be called many times a
// lease.
void end_faulty_leases(ServerState& server);
// Asks jobs to make room for higher ones. To be called several times a second.
void make_room(ServerState& server);

}  // namespace hone::server
