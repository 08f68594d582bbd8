#pragma once

#include <cstdint>
#include <string>

#include "common/rpc/connection.h"
#include "server/service/engines.h"

namespace hone::server {

inline constexpr const char* kDefaultHttpAddress = "127.0.0.1:7375";

// main.cpp describes each.
struct Flags {
  std::string data_dir = "hone-data";
  std::string database;
  int database_connections = 16;
  std::string blob_store;
  std::string signed_urls = "auto";
  std::string listen = rpc::kDefaultAddress;
  std::string metrics_listen = "127.0.0.1:7374";
  std::optional<std::string> http_listen;
  double http_timeout_seconds = 30;
  double stop_seconds = 10;
  double chat_idle_seconds = 300;
  double chat_wait_seconds = 30;
  std::string credentials;
  std::optional<std::string> secret_key_file;
  bool mutual_tls = false;
  bool insecure = false;
  double lease_seconds = 60;
  double stall_seconds = 0;
  int max_attempts = 5;
  double keep_days = 0;
  std::int64_t max_user_storage = std::int64_t{4} << 40;
  int max_user_streams = 1000;
};

Location location_of(const Flags& flags);

// Until SIGTERM or SIGINT.
void serve(const Flags& flags);

}  // namespace hone::server
