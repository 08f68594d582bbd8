#pragma once

#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <google/protobuf/message.h>

#include <utility>

#include "common/files.h"

namespace hone {

// One end of a socket pair that carries protobuf messages. For one thread.
class Channel {
 public:
  static std::pair<Descriptor, Descriptor> make_pair();

  explicit Channel(Descriptor socket) : socket_(std::move(socket)), input_(socket_.get()) {}

  // Both return false once the other end has closed.
  bool send(const google::protobuf::Message& message);
  bool receive(google::protobuf::Message& message);

 private:
  Descriptor socket_;
  google::protobuf::io::FileInputStream input_;
};

}  // namespace hone
