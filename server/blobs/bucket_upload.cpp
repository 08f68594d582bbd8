#include "server/blobs/bucket_upload.h"

#include "common/base/at_once.h"
#include "common/base/error.h"
#include "common/base/jobs.h"
#include "common/base/text.h"

namespace hone::server {
namespace {

constexpr std::int64_t kHourSeconds = 3600;

// Another stream has finished or discarded the upload, and the sender's next look will show which.
template <class Step>
auto unless_overtaken(const Step& step) try {
  return step();
} catch (const Error& error) {
  if (error.code() != Code::kNotFound) throw;
  fail(Code::kUnavailable, "the upload has changed meanwhile: {}", error.what());
}

}  // namespace

std::string hash_object(Bucket& bucket, const std::string& name, const Bucket::Part& described) {
  constexpr std::int64_t kAtOnce = 4;
  Sha256 hash;
  for (std::int64_t offset = 0; offset < described.size; offset += kAtOnce * kPartBytes) {
    std::vector<std::string> pieces(
        std::min(kAtOnce, (described.size - offset - 1) / kPartBytes + 1));
    for_each_at_once(std::ssize(pieces), kAtOnce, [&](std::int64_t at) {
      pieces[at] = bucket.get(name, offset + at * kPartBytes, kPartBytes, described.etag);
    });
    for (const std::string& piece : pieces) hash.add(piece);
  }
  return hash.finish();
}

BucketUpload::BucketUpload(Bucket& bucket, Store& store, Upload upload, std::int64_t size,
                           Blobs::Record record)
    : bucket_(bucket),
      store_(store),
      upload_(std::move(upload)),
      size_(size),
      record_(std::move(record)) {
  constexpr std::int64_t kLargest = std::int64_t{5} << 40;
  if (size > kLargest)
    fail(Code::kResourceExhausted, "a file in a bucket may have {}", format_bytes(kLargest));
  checked_hash(upload_.sha256);
  load();
}

std::int64_t BucketUpload::size_of_part(std::int64_t number) const {
  return std::min(part_bytes(), size_ - (number - 1) * part_bytes());
}

bool BucketUpload::has_part(std::int64_t number) const {
  return parts_.contains(number) && parts_.at(number).size == size_of_part(number);
}

void BucketUpload::load() {
  staging_ = store_.read([&](Tables& tables) { return tables.objects.find_upload(upload_, true); })
                 .value_or(ObjectTable::Staging{"", size_});
  if (staging_.size != size_) return discard();
  if (staging_.multipart_id.empty()) return;
  try {
    try {
      parts_ = bucket_.list_parts(staging_.name, staging_.multipart_id);
    } catch (const Error& error) {
      if (error.code() != Code::kNotFound) throw;
      // An earlier stream broke off after it had joined them.
      bucket_.describe(staging_.name);
      is_joined_ = true;
      start_ = size_;
    }
  } catch (const Error& error) {
    if (error.code() != Code::kNotFound) throw;
    return discard();
  }
  for (std::int64_t number = 1; start_ < size_ && has_part(number); ++number)
    start_ += size_of_part(number);
  if (staging_.tail_end != received_bytes()) staging_.tail.clear();
}

void BucketUpload::discard() {
  if (!staging_.name.empty())
    store_.write([&](Tables& tables) { tables.objects.end_upload(staging_.name); });
  staging_ = {"", size_};
  parts_.clear();
  start_ = 0;
}

// Whatever becomes of this server, the object will not be left behind.
std::string BucketUpload::reserve_name(const std::string& name) {
  const std::int64_t due = timestamp_now().seconds() + kHourSeconds * kUnusedUploadsLast.count();
  store_.write([&](Tables& tables) { tables.objects.add_loose(name, due); });
  return name;
}

void BucketUpload::require_staging() {
  if (!staging_.name.empty()) return;
  ObjectTable::Staging own{"staging/" + random_id(), size_};
  if (is_in_parts()) own.multipart_id = bucket_.begin_parts(reserve_name(own.name));
  store_.write([&](Tables& tables) {
    const bool is_first = tables.objects.add_upload(upload_, own, timestamp_now().seconds());
    is_first ? tables.objects.forget_loose(own.name) : tables.objects.add_loose(own.name, 0);
    const auto found = tables.objects.find_upload(upload_, false);
    if (!found || found->size != size_)
      fail(Code::kUnavailable, "the upload has changed meanwhile");
    staging_.name = found->name;
    staging_.multipart_id = found->multipart_id;
  });
}

v1::Blob BucketUpload::offer_parts() {
  constexpr int kMostOffered = 32;
  require_staging();
  store_.write([&](Tables& tables) {
    tables.objects.touch_upload({staging_.name}, timestamp_now().seconds());
  });
  v1::Blob blob;
  blob.set_received_bytes(received_bytes());
  for (std::int64_t number = 1;
       !is_joined_ && size_of_part(number) > 0 && blob.parts_size() < kMostOffered; ++number) {
    if (has_part(number)) continue;
    v1::Blob::Part& part = *blob.add_parts();
    part.set_offset((number - 1) * part_bytes());
    part.set_size_bytes(size_of_part(number));
    part.set_url(
        bucket_.sign_put_part(staging_.name, staging_.multipart_id, number, part.size_bytes()));
  }
  return blob;
}

void BucketUpload::send_tail() {
  require_staging();
  bucket_.put_part(staging_.name, staging_.multipart_id, start_ / part_bytes() + 1, staging_.tail);
  start_ += std::ssize(staging_.tail);
  staging_.tail.clear();
}

bool BucketUpload::write(std::int64_t offset, std::string_view bytes) {
  if (offset > received_bytes()) fail_with_gap(offset, received_bytes());
  bytes.remove_prefix(std::min(received_bytes() - offset, std::ssize(bytes)));
  return unless_overtaken([&] {
    while (!bytes.empty()) {
      const std::int64_t whole = size_of_part(start_ / part_bytes() + 1);
      const std::string_view fitting = bytes.substr(0, whole - staging_.tail.size());
      staging_.tail.reserve(whole);
      staging_.tail.append(fitting);
      bytes.remove_prefix(fitting.size());
      if (is_in_parts() && std::ssize(staging_.tail) == whole) send_tail();
    }
    if (received_bytes() < size_) return false;
    finish();
    return true;
  });
}

std::int64_t BucketUpload::pause() {
  if (received_bytes() == 0) return 0;
  require_staging();
  staging_.tail_end = received_bytes();
  store_.write(
      [&](Tables& tables) { tables.objects.touch_upload(staging_, timestamp_now().seconds()); });
  return received_bytes();
}

std::string BucketUpload::store_tail() {
  if (sha256(staging_.tail) != upload_.sha256) return "";
  std::string name = reserve_name(fmt::format("blobs/{}.{}", upload_.sha256, random_id()));
  bucket_.put(name, staging_.tail);
  return name;
}

std::string BucketUpload::store_parts() {
  if (!is_joined_)
    bucket_.join_parts(staging_.name, staging_.multipart_id,
                       bucket_.list_parts(staging_.name, staging_.multipart_id));
  const Bucket::Part joined = bucket_.describe(staging_.name);
  if (joined.size != size_ || hash_object(bucket_, staging_.name, joined) != upload_.sha256)
    return "";
  std::string name = reserve_name(fmt::format("blobs/{}.{}", upload_.sha256, random_id()));
  bucket_.copy(staging_.name, joined, name);
  return name;
}

// A copy that was there may be damaged, so the new one takes its place. Its readers have an hour.
void BucketUpload::finish() {
  const std::string name = is_in_parts() ? store_parts() : store_tail();
  if (name.empty()) {
    discard();
    fail_with_other_hash(upload_.sha256);
  }
  const std::int64_t in_an_hour = timestamp_now().seconds() + kHourSeconds;
  store_.write([&](Tables& tables) {
    record_(tables);
    if (!tables.objects.take_loose(name, in_an_hour))
      fail(Code::kUnavailable, "storing {} has taken most of a day", upload_.sha256);
    tables.objects.put(upload_.sha256, {name, size_}, in_an_hour);
    if (!staging_.name.empty()) tables.objects.end_upload(staging_.name);
  });
}

}  // namespace hone::server
