#include <gmock/gmock.h>

#include <random>

#include "server/blobs/bucket_upload.h"
#include "tests/unit/expect_error.h"
#include "tests/unit/queue_fixture.h"

namespace hone::server {
namespace {

class Uploads : public Queue {
 protected:
  // One stream, to whichever server is next.
  v1::Blob send(const std::string& hash, const std::string& content, std::int64_t offset,
                std::int64_t end) {
    BlobAccess access(server(), anyone_, "");
    const v1::Blob blob =
        access.write(hash, std::ssize(content), offset, content.substr(offset, end - offset));
    return blob.complete() ? blob : access.pause();
  }

  std::int64_t received(const std::string& hash) {
    return BlobAccess(server(), anyone_, "").status(hash).received_bytes();
  }

  std::string fetch(const std::string& hash, std::int64_t offset) {
    std::string content;
    for (const Chunks next = BlobAccess(server(), anyone_, "").read(hash, offset);
         const auto chunk = next();)
      content += *chunk;
    return content;
  }
};

TEST_F(Uploads, GoOnAtAnyServerAfterAnyBreakAndMayRepeatThemselves) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const std::int64_t size :
       {std::int64_t{1}, std::int64_t{6}, kPartBytes, 2 * kPartBytes + 1}) {
    std::string content(size, '\0');
    for (std::int64_t at = 0; at < size; at += 997) content[at] = static_cast<char>(random());
    const std::string hash = sha256(content);
    const auto below = [&](std::int64_t bound) {
      return static_cast<std::int64_t>(random() % bound);
    };
    for (std::int64_t sent = 0; sent < size; restart()) {
      ASSERT_EQ(received(hash), sent);
      if (sent + 1 < size)
        EXPECT_THAT([&] { send(hash, content, sent + 1, size); },
                    Throws(Code::kFailedPrecondition));
      const std::int64_t end = std::min(size, sent + 1 + below(size / 2 + 1));
      const v1::Blob blob = send(hash, content, sent - below(sent + 1), end);
      ASSERT_EQ(std::pair(blob.received_bytes(), blob.complete()), std::pair(end, end == size));
      sent = end;
    }
    EXPECT_TRUE(fetch(hash, 0) == content);
    EXPECT_TRUE(fetch(hash, size / 3) == content.substr(size / 3));
  }
}

TEST_F(Uploads, OfNothingAreBlobsToo) {
  EXPECT_TRUE(send(sha256(""), "", 0, 0).complete());
  EXPECT_EQ(fetch(sha256(""), 0), "");
}

TEST_F(Uploads, WithWrongBytesAreForgotten) {
  const std::string hash = sha256("right");
  for (const std::int64_t size : {std::int64_t{5}, kPartBytes + 1}) {
    const std::string wrong(size, 'x');
    send(hash, wrong, 0, 3);
    EXPECT_THAT([&] { send(hash, wrong, 3, size); }, Throws(Code::kDataLoss));
    EXPECT_EQ(received(hash), 0);
    EXPECT_THAT(server().blobs.list(), testing::IsEmpty());
  }
  EXPECT_THAT([&] { received("../hone.db"); }, Refuses("not a SHA-256"));
}

}  // namespace
}  // namespace hone::server
