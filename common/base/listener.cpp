#include "common/base/listener.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <memory>

#include "common/base/error.h"

namespace hone {
namespace {

// Both are empty for what is not an address of IP.
std::pair<std::string, std::string> host_and_port(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  ::getnameinfo(address, sizeof(sockaddr_storage), host.data(), host.size(), port.data(),
                port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), port.data()};
}

}  // namespace

Listener::Listener(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), "0", &hints, &found))
    refuse("ranks cannot listen on {}: {}", host, ::gai_strerror(error));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  address_ = host_and_port(found->ai_addr).first;
  if (address_ == "0.0.0.0" || address_ == "::")
    refuse("ranks cannot listen on {}: the others need one address at which to reach them", host);

  socket_ = Descriptor(::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* bound = reinterpret_cast<sockaddr*>(&storage);
  if (::bind(socket_.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      ::listen(socket_.get(), SOMAXCONN) != 0 || ::getsockname(socket_.get(), bound, &size) != 0)
    fail_with_errno("ranks cannot listen on " + host);
  port_ = std::stoi(host_and_port(bound).second);
}

std::string Listener::interface() const {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) fail_with_errno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  for (const ifaddrs* entry = first; entry; entry = entry->ifa_next) {
    if (entry->ifa_addr && host_and_port(entry->ifa_addr).first == address_) return entry->ifa_name;
  }
  fail(Code::kInternal, "no network interface has the address {}", address_);
}

int Listener::copy_descriptor() const { return ::fcntl(socket_.get(), F_DUPFD_CLOEXEC, 0); }

}  // namespace hone
