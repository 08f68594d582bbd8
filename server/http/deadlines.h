#pragma once

#include <map>
#include <mutex>
#include <thread>

#include "server/service/fleet.h"

namespace hone::server::http {

// Cuts off the clients that send too slowly. The library's own timeout is only for those that send
// nothing at all. Safe to share between threads.
class Deadlines {
 public:
  static constexpr double kLeastBytesASecond = 16 << 10;

  explicit Deadlines(Seconds patience);

  // The socket has that long from now.
  void start(int socket);
  // Each byte buys more time, but it never has more than at the start.
  void credit(int socket, std::size_t bytes);
  // Also before the socket is closed.
  void stop(int socket);

 private:
  void watch(const std::stop_token& stop);

  Seconds patience_;
  std::mutex mutex_;
  std::map<int, Seconds> ends_;
  std::jthread watcher_;
};

}  // namespace hone::server::http
