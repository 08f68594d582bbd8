#pragma once

#include <map>
#include <vector>

#include "server/service/fleet.h"

namespace hone::server {

// Which running jobs must leave their devices, each with the waiting job that it makes room for.
// `waiting` is in the order of the queue. A job first counts on devices that are free or being
// left; failing that, it displaces the jobs of the lowest priority under its own, and of those the
// youngest, but none unless it then has a device for each of its ranks. Against another user's job,
// only shared priorities count. Only training and chats are displaced.
std::map<JobId, JobId> plan_preemptions(const std::vector<v1::Job>& waiting, const Roster& roster,
                                        const std::map<JobId, Holding>& holdings);

}  // namespace hone::server
