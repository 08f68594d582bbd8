// LibTorch's store, Gloo and NCCL each listen on TCP for the other ranks, and take whoever
// connects. These two replace the C library's functions for the whole trainer, so that no other
// account of this machine gets in. Other machines are kept out by the private network that ranks
// need.
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/socket_owner.h"

namespace {

std::optional<hone::SocketAddress> end_of(int socket, int (*ask)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  return ask(socket, address, &size) == 0 ? hone::SocketAddress::of(address) : std::nullopt;
}

bool admits(int connection) {
  const auto own = end_of(connection, ::getsockname);
  if (!own) return true;
  const auto peer = end_of(connection, ::getpeername);
  if (!peer) return false;
  if (const auto owner = hone::socket_owner(*peer, *own)) return *owner == ::geteuid();
  return !own->is_loopback() && !peer->is_loopback() && !peer->has_host_of(*own);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" int accept4(int listener, sockaddr* peer, socklen_t* size, int flags) {
  for (;;) {
    const auto connection = static_cast<int>(::syscall(SYS_accept4, listener, peer, size, flags));
    if (connection < 0 || admits(connection)) return connection;
    ::close(connection);
  }
}

extern "C" int accept(int listener, sockaddr* peer, socklen_t* size) {
  return accept4(listener, peer, size, 0);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
