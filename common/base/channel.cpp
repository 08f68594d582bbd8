#include "common/base/channel.h"

#include <google/protobuf/util/delimited_message_util.h>
#include <sys/socket.h>

#include <array>

#include "common/base/error.h"

namespace hone {

std::pair<Descriptor, Descriptor> Channel::make_pair() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail_with_errno("cannot make a socket pair");
  }
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

bool Channel::send(const google::protobuf::Message& message) {
  const std::lock_guard lock(sending_);
  return google::protobuf::util::SerializeDelimitedToFileDescriptor(message, socket_.get());
}

void Channel::stop_receiving() { ::shutdown(socket_.get(), SHUT_RD); }

bool Channel::receive(google::protobuf::Message& message) {
  message.Clear();
  return google::protobuf::util::ParseDelimitedFromZeroCopyStream(&message, &input_, nullptr);
}

}  // namespace hone
