#include "server/base/turns.h"

#include <algorithm>
#include <tuple>

namespace hone::server {

std::vector<Place> in_turns(std::vector<Place> places, std::map<std::string, Standing> standings,
                            std::size_t most) {
  // Each owner's next is their last.
  std::ranges::sort(places, {}, [](const Place& one) { return std::pair(one.priority, -one.id); });
  std::map<std::string, std::vector<Place>> by_owner;
  std::int64_t latest_turn = 0;
  for (Place& place : places) {
    const Standing& standing = standings[place.owner];
    latest_turn = std::max(latest_turn, standing.last_turn);
    if (place.devices <= standing.cap.value_or(INT64_MAX))
      by_owner[place.owner].push_back(std::move(place));
  }
  // The least is the most deserving. `~` turns the order round, where `-` could overflow.
  const auto rank = [&](const auto& entry) {
    const Place& next = entry.second.back();
    const Standing& standing = standings[entry.first];
    return std::tuple(~next.shared_priority, standing.held, standing.last_turn, next.id);
  };
  std::vector<Place> line;
  while (!by_owner.empty() && line.size() < most) {
    const auto next = std::ranges::min_element(by_owner, {}, rank);
    auto& [owner, own] = *next;
    Standing& standing = standings[owner];
    standing.held += own.back().devices;
    standing.last_turn = ++latest_turn;
    const bool is_within_cap = standing.held <= standing.cap.value_or(INT64_MAX);
    if (is_within_cap) line.push_back(std::move(own.back()));
    own.pop_back();
    if (!is_within_cap || own.empty()) by_owner.erase(next);
  }
  return line;
}

}  // namespace hone::server
