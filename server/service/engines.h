#pragma once

#include "server/base/secret_key.h"
#include "server/blobs/bucket_blobs.h"
#include "server/store/store.h"

namespace hone::server {

// Where a service keeps what it has. What has no URL is in the folder.
struct Location {
  fs::path folder;
  std::string database;
  std::string blob_store;
  int database_connections = 16;
  BucketBlobs::SignedUrls signed_urls = BucketBlobs::SignedUrls::kAlways;
};

// A store and its blobs. It refuses a pair that do not belong together.
struct Engines {
  // Makes or upgrades what is missing.
  Engines(const Location& location, const SecretKey& key);
  // Only to read, beside servers too.
  explicit Engines(const Location& location);

  std::unique_ptr<Store> store;
  std::unique_ptr<Blobs> blobs;
};

// Refuses a folder without a database.
void require_data_folder(const fs::path& folder);
// Refuses a location at which a server would not see what is stored there, before anything is
// written.
void check_location(const Location& location);

}  // namespace hone::server
