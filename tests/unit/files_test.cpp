#include "common/files.h"

#include <csignal>

#include "common/hash.h"
#include "common/jobs.h"
#include "common/json.h"
#include "common/process.h"
#include "common/safetensors.h"
#include "server/blob_store.h"
#include "tests/unit/expect_error.h"

namespace hone {
namespace {

using testing::ElementsAre;

TEST(Paths, NamesFromOutsideStayInside) {
  EXPECT_EQ(checked_relative("a/b..c"), "a/b..c");
  for (const char* name : {"", "/a", "../a", "a/../../b", "a/", "."}) {
    EXPECT_THAT([&] { checked_relative(name); }, Refuses("not a plain relative path")) << name;
  }
  EXPECT_TRUE(is_within("/models/a", "/models") && is_within("/models", "/"));
  EXPECT_FALSE(is_within("/models2", "/models") || is_within("/models/../a", "/models") ||
               is_within("/a", ""));
}

TEST(TemporaryFolder, ClearingUpSparesOtherFiles) {
  const TemporaryFolder parent;
  const TemporaryFolder left(parent.path());
  write_file(parent.path() / "hone-sft.yaml", "mine");
  write_file(left.path() / "stale", "");
  remove_temporary_folders(parent.path());
  EXPECT_THAT(list_files(parent.path()), ElementsAre("hone-sft.yaml"));
}

TEST(Errors, HaveMessagesThatProtobufCanCarry) {
  EXPECT_STREQ(to_error(std::runtime_error("caf\xE9!")).what(), "caf�!");
}

TEST(Json, DeepNestingIsRefusedWithoutRecursion) {
  EXPECT_THAT([] { parse_json(std::string(1'000'000, '[') + std::string(1'000'000, ']'), "row"); },
              Refuses("row: it is nested more than"));
}

TEST(Process, SaysHowItEnded) {
  EXPECT_EQ(Process("/bin/sh", {"-c", "exit 3"}).wait(), "exited with status 3");
  Process sleeper("/bin/sleep", {"100"});
  EXPECT_TRUE(sleeper.running());
  sleeper.signal(SIGKILL);
  EXPECT_EQ(sleeper.wait(), "was ended by SIGKILL");
}

TEST(Retention, SparesTheNewestAndTheBest) {
  EXPECT_THAT(checkpoints_to_drop({1, 2, 3, 4}, 0, 0), ElementsAre());
  EXPECT_THAT(checkpoints_to_drop({1, 2, 3, 4}, 2, 0), ElementsAre(1, 2));
  EXPECT_THAT(checkpoints_to_drop({1, 2, 3, 4}, 2, 1), ElementsAre(2, 3));
  EXPECT_THAT(checkpoints_to_drop({1, 2, 3, 4}, 1, 2), ElementsAre(1, 3));
}

class Safetensors : public testing::Test {
 protected:
  void write(std::int64_t shard_bytes) const {
    const std::vector<std::string> contents = {"12345678", "abcd", "wxyz"};
    write_tensors(folder_.path(), "model",
                  {{"a", "F32", {2, 1}}, {"b", "BF16", {2}}, {"c", "F32", {}}}, shard_bytes,
                  [&](std::size_t index) -> std::string_view { return contents[index]; });
  }
  void open() const { const TensorFiles files(folder_.path(), "model"); }

  TemporaryFolder folder_;
};

TEST_F(Safetensors, ShardsReadBack) {
  write(8);
  EXPECT_THAT(shard_names(folder_.path(), "model"),
              ElementsAre("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"));
  const TensorFiles files(folder_.path(), "model");
  EXPECT_THAT(files.tensors().at("a").shape, ElementsAre(2, 1));
  EXPECT_EQ(files.tensors().at("c").bytes, "wxyz");

  fs::remove(folder_.path() / "model-00002-of-00002.safetensors");
  EXPECT_THAT([&] { open(); }, Refuses("model-00002-of-00002.safetensors is missing"));
}

TEST_F(Safetensors, EveryTruncationIsRefusedByName) {
  write(1000);
  const fs::path file = folder_.path() / "model.safetensors";
  for (std::uintmax_t size = fs::file_size(file); size-- > 0;) {
    fs::resize_file(file, size);
    EXPECT_THAT([&] { open(); }, Refuses("model.safetensors: it is cut short")) << size;
  }
}

TEST_F(Safetensors, AHeaderThatLiesIsRefused) {
  for (const std::string header :
       {R"({"a":{"dtype":"F32","shape":[3],"data_offsets":[0,4]}})",
        R"({"a":{"dtype":"F32","shape":[4611686018427387905,4],"data_offsets":[0,16]}})",
        R"({"a":{"dtype":"F32","shape":[1],"data_offsets":[-4,0]}})", R"({"a":7})", "[]"}) {
    const std::uint64_t length = header.size();
    write_file(folder_.path() / "model.safetensors",
               std::string(bytes_of(std::span(&length, 1))) + header + std::string(16, 'x'));
    EXPECT_THAT([&] { open(); }, Refuses("model.safetensors: ")) << header;
  }
}

TEST(BlobStore, AnUploadGoesOnAfterARestartAndMayRepeatItself) {
  const TemporaryFolder folder;
  const std::string hash = sha256("abcdef");
  EXPECT_FALSE(server::BlobStore(folder.path()).write(hash, 6, 0, "abc").complete);

  server::BlobStore blobs(folder.path());
  EXPECT_EQ(blobs.status(hash).received_bytes, 3);
  EXPECT_THAT([&] { blobs.open(hash); }, Throws(Code::kNotFound));
  EXPECT_THAT([&] { blobs.write(hash, 6, 4, "ef"); }, Throws(Code::kFailedPrecondition));
  EXPECT_TRUE(blobs.write(hash, 6, 2, "cdef").complete);
  EXPECT_TRUE(blobs.write(hash, 6, 0, "x").complete);
  EXPECT_EQ(blobs.open(hash).read(0, 100), "abcdef");
}

TEST(BlobStore, WrongBytesAreForgotten) {
  const TemporaryFolder folder;
  server::BlobStore blobs(folder.path());
  EXPECT_THAT([&] { blobs.write(sha256("right"), 5, 0, "wrong"); }, Throws(Code::kDataLoss));
  EXPECT_EQ(blobs.status(sha256("right")).received_bytes, 0);
  EXPECT_TRUE(blobs.write(sha256(""), 0, 0, "").complete);
  EXPECT_THAT([&] { blobs.status("../hone.db"); }, Refuses("not a SHA-256"));
}

}  // namespace
}  // namespace hone
