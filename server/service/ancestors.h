// How a job takes over what earlier ones have left: their files become its own inputs, so it needs
// nothing more of them.
#pragma once

#include <functional>
#include <string>

#include "common/base/jobs.h"
#include "common/spec/job_reference.h"
#include "server/store/job_table.h"

namespace hone::server {

struct Ancestor {
  JobRecord record;
  // The one that was named; or without a step, the one that it would resume from.
  std::optional<v1::Checkpoint> checkpoint;
};
using FindAncestor = std::function<Ancestor(const spec::JobReference&)>;

// Without the key in their paths.
Files inputs_under(const v1::Job& job, const std::string& key);

// Acts on the job's `source_job`, and on each `job:ID` under whose key it has no inputs. Returns
// the encrypted Hub token of the job that its model comes from, if there is one.
std::string take_from_ancestors(v1::Job& job, const FindAncestor& find);

// If the job has trained an adapter on another job's model, which nothing outside the server can
// name: the files of that model, for its result to hold too.
Files base_for_result(const v1::Job& job);

// For a job on the base of an adapter: the towers that the adapter's job gave that Cambrian.
void take_towers_of_base(v1::Job& job, const v1::Job& trained);

}  // namespace hone::server
