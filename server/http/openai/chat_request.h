#pragma once

#include "hone/v1/chat.pb.h"
#include "server/http/parameters.h"

namespace hone::server::http {

// The body of a request for a chat completion, in Hone's terms.
struct ChatRequest {
  // Refuses, by name, whatever Hone cannot honour.
  ChatRequest(const Call& call, Parameters body);

  // As it was given.
  std::string model;
  v1::JobSpec settings;
  bool wants_base = false;
  v1::Chat chat;
  bool streams = false;
  bool streams_usage = false;
};

}  // namespace hone::server::http
