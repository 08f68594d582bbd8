#include "common/base/socket_owner.h"

#include <arpa/inet.h>
#include <fmt/ranges.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cstring>
#include <fstream>
#include <span>
#include <sstream>

#include "common/base/files.h"

namespace hone {
namespace {

// As the kernel holds it, for a socket of that family.
std::span<const std::uint32_t> words_of(const SocketAddress& address, bool as_ipv4) {
  return std::span(address.host.s6_addr32).subspan(as_ipv4 ? 3 : 0);
}

}  // namespace

std::optional<SocketAddress> SocketAddress::of(const sockaddr* address) {
  if (address->sa_family == AF_INET6) {
    const auto* given = reinterpret_cast<const sockaddr_in6*>(address);
    return SocketAddress{given->sin6_addr, ntohs(given->sin6_port)};
  }
  if (address->sa_family != AF_INET) return std::nullopt;
  const auto* given = reinterpret_cast<const sockaddr_in*>(address);
  SocketAddress mapped{.port = ntohs(given->sin_port)};
  mapped.host.s6_addr32[2] = htonl(0xffff);
  mapped.host.s6_addr32[3] = given->sin_addr.s_addr;
  return mapped;
}

std::optional<SocketAddress> SocketAddress::of(const std::string& host, std::uint16_t port) {
  SocketAddress address{.port = port};
  const std::string text = host.find(':') == std::string::npos ? "::ffff:" + host : host;
  if (::inet_pton(AF_INET6, text.c_str(), &address.host) != 1) return std::nullopt;
  return address;
}

bool SocketAddress::is_ipv4() const { return IN6_IS_ADDR_V4MAPPED(&host); }

bool SocketAddress::is_loopback() const {
  return is_ipv4() ? host.s6_addr[12] == IN_LOOPBACKNET : IN6_IS_ADDR_LOOPBACK(&host);
}

bool SocketAddress::has_host_of(const SocketAddress& other) const {
  return IN6_ARE_ADDR_EQUAL(&host, &other.host);
}

std::optional<uid_t> socket_owner(const SocketAddress& peer, const SocketAddress& own) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{{.nlmsg_len = sizeof request,
             .nlmsg_type = SOCK_DIAG_BY_FAMILY,
             .nlmsg_flags = NLM_F_REQUEST},
            {.sdiag_family = static_cast<std::uint8_t>(peer.is_ipv4() ? AF_INET : AF_INET6),
             .sdiag_protocol = IPPROTO_TCP,
             .idiag_states = ~0U,
             .id = {.idiag_sport = htons(peer.port),
                    .idiag_dport = htons(own.port),
                    .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
  std::ranges::copy(words_of(peer, peer.is_ipv4()), request.body.id.idiag_src);
  std::ranges::copy(words_of(own, peer.is_ipv4()), request.body.id.idiag_dst);
  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } reply{};
  const Descriptor kernel(::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  const bool answers = ::send(kernel.get(), &request, sizeof request, 0) > 0 &&
                       ::recv(kernel.get(), &reply, sizeof reply, 0) == sizeof reply &&
                       reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY;
  // Sandboxes such as gVisor lack this interface.
  if (!answers) return socket_owner_in_proc(peer, own);
  // A socket that has been closed is listed as root's.
  if (reply.body.idiag_state != TCP_ESTABLISHED || reply.body.idiag_inode == 0) return std::nullopt;
  return reply.body.idiag_uid;
}

std::optional<uid_t> socket_owner_in_proc(const SocketAddress& peer, const SocketAddress& own) {
  for (const bool as_ipv4 : {true, false}) {
    if (as_ipv4 && !peer.is_ipv4()) continue;
    const std::string wanted =
        fmt::format(": {:08X}:{:04X} {:08X}:{:04X} {:02X} ", fmt::join(words_of(peer, as_ipv4), ""),
                    peer.port, fmt::join(words_of(own, as_ipv4), ""), own.port, +TCP_ESTABLISHED);
    std::ifstream table(as_ipv4 ? "/proc/net/tcp" : "/proc/net/tcp6");
    for (std::string line; std::getline(table, line);) {
      const std::size_t at = line.find(wanted);
      if (at == std::string::npos) continue;
      std::istringstream rest(line.substr(at + wanted.size()));
      std::string other;
      uid_t owner = 0;
      std::uint64_t inode = 0;
      if (rest >> other >> other >> other >> owner >> other >> inode && inode != 0) return owner;
    }
  }
  return std::nullopt;
}

}  // namespace hone
