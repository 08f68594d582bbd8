#pragma once

#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <google/protobuf/message.h>

#include <mutex>
#include <utility>

#include "common/base/files.h"

namespace hone {

// One end of a socket pair that carries protobuf messages. Any thread may send, and one may
// receive.
class Channel {
 public:
  static std::pair<Descriptor, Descriptor> make_pair();

  explicit Channel(Descriptor socket) : socket_(std::move(socket)), input_(socket_.get()) {}

  // Both return false once the other end has closed.
  bool send(const google::protobuf::Message& message);
  bool receive(google::protobuf::Message& message);
  // Makes a `receive` that waits, and every later one, return false.
  void stop_receiving();

 private:
  Descriptor socket_;
  std::mutex sending_;
  google::protobuf::io::FileInputStream input_;
};

}  // namespace hone
