#include "server/blobs/bucket_blobs.h"

#include <spdlog/spdlog.h>

#include "common/base/at_once.h"
#include "common/base/error.h"
#include "common/base/jobs.h"
#include "common/base/limits.h"
#include "server/blobs/bucket_upload.h"

namespace hone::server {

BucketBlobs::BucketBlobs(const std::string& url, const fs::path& data_folder, Store& store,
                         SignedUrls signed_urls)
    : bucket_(url),
      drafts_(data_folder / "drafts"),
      store_(store),
      signs_urls_(signed_urls == SignedUrls::kAlways ||
                  (signed_urls == SignedUrls::kOnlyWithTls && bucket_.uses_tls())) {}

std::string BucketBlobs::identity(bool makes_it) try {
  return bucket_.get("blobs.id");
} catch (const Error& error) {
  if (error.code() != Code::kNotFound) throw;
  if (!makes_it) return "";
  std::string made = random_id();
  bucket_.put("blobs.id", made);
  return made;
}

std::optional<ObjectTable::Object> BucketBlobs::find(const std::string& sha256) {
  return store_.read([&](Tables& tables) { return tables.objects.find(checked_hash(sha256)); });
}

std::string BucketBlobs::place_of(const std::string& sha256) {
  return bucket_.url_of(find(sha256).value_or(ObjectTable::Object{"blobs/" + sha256}).name);
}

std::optional<std::int64_t> BucketBlobs::size_of(Tables& tables, const std::string& sha256) {
  const auto object = tables.objects.find(checked_hash(sha256));
  return object && !object->is_damaged ? std::optional(object->size) : std::nullopt;
}

std::vector<std::string> BucketBlobs::list() {
  const std::string folder = "blobs/";
  std::set<std::string> hashes;
  for (const std::string& name : bucket_.list(folder)) {
    if (!store_.read([&](Tables& tables) { return tables.objects.is_loose(name); }))
      hashes.insert(name.substr(folder.size(), name.find('.') - folder.size()));
  }
  return {hashes.begin(), hashes.end()};
}

// One that was set aside may have been restored since.
Chunks BucketBlobs::open(const std::string& sha256, std::int64_t offset) {
  const std::optional<ObjectTable::Object> object = find(sha256);
  if (!object || (object->is_damaged && !has_hash(*object, sha256)))
    fail(Code::kDataLoss, "the server's copy is damaged or lost ({})", place_of(sha256));
  return [this, object = *object, offset, ahead = std::string(),
          at = std::size_t{0}]() mutable -> std::optional<std::string> {
    if (offset >= object.size) return std::nullopt;
    if (at == ahead.size()) try {
        ahead = bucket_.get(object.name, offset, std::min(kPartBytes, object.size - offset));
        at = 0;
      } catch (const Error& error) {
        if (error.code() != Code::kNotFound) throw;
        fail(Code::kDataLoss, "the server's copy is damaged or lost ({})",
             bucket_.url_of(object.name));
      }
    std::string chunk = ahead.substr(at, limits::kChunkBytes);
    at += chunk.size();
    offset += std::ssize(chunk);
    return chunk;
  };
}

bool BucketBlobs::has_hash(const ObjectTable::Object& object, const std::string& sha256) try {
  if (object.size <= kPartBytes) return hone::sha256(bucket_.get(object.name)) == sha256;
  return hash_object(bucket_, object.name, bucket_.describe(object.name)) == sha256;
} catch (const Error& error) {
  if (error.code() != Code::kNotFound) throw;
  return false;
}

bool BucketBlobs::is_whole(const std::string& sha256) {
  const auto object = find(sha256);
  return object && has_hash(*object, sha256);
}

void BucketBlobs::set_aside_if_damaged(const std::string& sha256) {
  const auto object = find(sha256);
  if (!object || object->is_damaged != has_hash(*object, sha256)) return;
  store_.write([&](Tables& tables) {
    tables.objects.set_damaged(sha256, object->name, !object->is_damaged);
  });
  if (!object->is_damaged) spdlog::error("{} is damaged or missing", bucket_.url_of(object->name));
}

std::int64_t BucketBlobs::received_bytes(const Upload& upload) {
  const auto staging =
      store_.read([&](Tables& tables) { return tables.objects.find_upload(upload, false); });
  return staging ? BucketUpload(bucket_, store_, upload, staging->size).received_bytes() : 0;
}

std::int64_t BucketBlobs::reserved_bytes(Tables& tables, const Upload& upload) {
  const auto staging = tables.objects.find_upload(upload, false);
  return staging ? staging->size : 0;
}

std::int64_t BucketBlobs::reserved_bytes(Tables& tables, const std::string& user) {
  return tables.objects.reserved_bytes(user);
}

std::unique_ptr<Blobs::Writer> BucketBlobs::open_upload(const Upload& upload, std::int64_t size,
                                                        Record record) {
  return std::make_unique<BucketUpload>(bucket_, store_, upload, size, std::move(record));
}

std::optional<v1::Blob> BucketBlobs::offer_parts(const Upload& upload, std::int64_t size) {
  if (!signs_urls_ || size <= kPartBytes) return std::nullopt;
  return BucketUpload(bucket_, store_, upload, size).offer_parts();
}

std::optional<std::string> BucketBlobs::offer_url(const std::string& sha256) {
  const auto object = signs_urls_ ? find(sha256) : std::nullopt;
  if (!object || object->is_damaged || object->size <= kPartBytes) return std::nullopt;
  return bucket_.sign_get(object->name);
}

// Nobody goes on with it after a break, so it shares its parts with no other upload of that file.
void BucketBlobs::adopt(const Draft& draft, const Upload& upload, const Record& record) {
  upload_all(*this, {"draft " + random_id(), "", upload.sha256}, draft.size(),
             std::bind_front(chunks_of_file, draft.path()), record);
}

bool BucketBlobs::remove_loose(std::int64_t time) {
  const auto names = store_.read([&](Tables& tables) {
    const auto due = tables.objects.loose_by(time);
    return due.empty() || store_.keeps_blobs(tables) ? std::vector<std::string>() : due;
  });
  if (names.empty()) return false;
  for_each_at_once(std::ssize(names), 4, [&](std::int64_t at) {
    bucket_.drop_parts(names[at]);
    bucket_.remove(names[at]);
  });
  store_.write([&](Tables& tables) {
    for (const std::string& name : std::set(names.begin(), names.end()))
      tables.objects.forget_loose(name);
  });
  return true;
}

// The row goes first, and then the bytes. An upload that ends meanwhile has another object.
bool BucketBlobs::remove_released() {
  const auto released = store_.read([](Tables& tables) { return tables.references.released(); });
  bool has_removed = false;
  if (!released.empty()) {
    store_.write([&](Tables& tables) {
      has_removed = !store_.keeps_blobs(tables);
      if (!has_removed) return;
      for (const auto& [id, hash] : released) {
        tables.objects.lock(hash);
        if (!tables.references.is_referenced(hash)) tables.objects.remove(hash);
      }
      tables.references.forget(released);
    });
  }
  // This also finds out when the bucket is back.
  if (is_away()) identity(false);
  return remove_loose(timestamp_now().seconds()) || has_removed;
}

void BucketBlobs::drop_uploads(Time before) {
  using std::chrono::system_clock;
  for (const fs::path& draft : list_folder(drafts_)) {
    std::error_code finished;
    const fs::file_time_type written = fs::last_write_time(draft, finished);
    if (!finished && std::chrono::file_clock::to_sys(written) < before) fs::remove(draft);
  }
  const auto find_abandoned = [&](Tables& tables) {
    return tables.objects.abandoned_uploads(system_clock::to_time_t(before));
  };
  if (store_.read(find_abandoned).empty()) return;
  store_.write([&](Tables& tables) {
    for (const std::string& name : find_abandoned(tables)) tables.objects.end_upload(name);
  });
}

}  // namespace hone::server
