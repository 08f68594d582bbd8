#pragma once

#include <string>

#include "common/base/files.h"

namespace hone {

// A TCP socket that listens on a free port of one of this machine's addresses, and on no other.
class Listener {
 public:
  // Takes a name or a number. Refuses one that is not this machine's, or that stands for all.
  explicit Listener(const std::string& host);

  // As a number.
  const std::string& address() const { return address_; }
  int port() const { return port_; }
  // The network interface that has the address, such as `eth0`.
  std::string interface() const;
  // A copy, which is the caller's to close.
  int copy_descriptor() const;

 private:
  Descriptor socket_;
  std::string address_;
  int port_ = 0;
};

}  // namespace hone
