// The order of the queue. Each owner's jobs go by their own priorities and then by age. Between
// owners, the higher shared priority goes first; then the owner who holds the fewest devices; then
// the one whose last turn ended longest ago; then the older job.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace hone::server {

// A job that waits.
struct Place {
  std::int64_t id;
  std::string needs;
  std::string owner;
  std::int64_t priority;
  std::int64_t shared_priority;
  // For a preparation, 1.
  std::int64_t devices;
};

// An owner's, in the line for devices or in that for preparations.
struct Standing {
  std::int64_t held = 0;
  std::optional<std::int64_t> cap;
  std::int64_t last_turn = 0;
};

// The first jobs in the order in which they would start, if no other ended meanwhile. An owner's
// jobs wait behind one that their cap does not let start now, unless it never would.
std::vector<Place> in_turns(std::vector<Place> places, std::map<std::string, Standing> standings,
                            std::size_t most);

}  // namespace hone::server
