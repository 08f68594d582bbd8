#pragma once

#include <string>
#include <vector>

#include "hone/v1/job.pb.h"

namespace hone::client {

struct Run {
  v1::Job job;
  // With each step once.
  std::vector<v1::Event> events;
  // Those that are still kept.
  std::vector<v1::Checkpoint> checkpoints;
  // Where it was read from, if not from a server. Then its attempts and checkpoints are not known.
  std::string folder;
};

// One HTML page that shows the runs side by side. It loads nothing, and has no script.
std::string render_page(const std::vector<Run>& runs);

}  // namespace hone::client
