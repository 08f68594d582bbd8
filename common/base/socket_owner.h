// Which account of this machine is at the other end of a TCP connection.
#pragma once

#include <netinet/in.h>
#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>

namespace hone {

// An address of IPv4 is held in its mapped form.
struct SocketAddress {
  in6_addr host{};
  std::uint16_t port = 0;

  // Nothing for another family than IP's, or for a host that is not a number.
  static std::optional<SocketAddress> of(const sockaddr* address);
  static std::optional<SocketAddress> of(const std::string& host, std::uint16_t port);

  bool is_ipv4() const;
  bool is_loopback() const;
  bool has_host_of(const SocketAddress& other) const;
  bool operator==(const SocketAddress& other) const {
    return has_host_of(other) && port == other.port;
  }
};

// The owner of the socket at `peer` that is connected to `own`. Nothing if that has been closed, or
// is on another machine. The second is slower, and the first uses it where it must.
std::optional<uid_t> socket_owner(const SocketAddress& peer, const SocketAddress& own);
std::optional<uid_t> socket_owner_in_proc(const SocketAddress& peer, const SocketAddress& own);

}  // namespace hone
