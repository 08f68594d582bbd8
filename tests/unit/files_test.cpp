#include "common/base/files.h"

#include <unistd.h>

#include <csignal>

#include "common/base/hash.h"
#include "common/base/jobs.h"
#include "common/base/json.h"
#include "common/base/listener.h"
#include "common/base/process.h"
#include "common/base/socket_owner.h"
#include "common/formats/tensor_files.h"
#include "common/rpc/credentials.h"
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

TEST(Json, IntegersAreExactOrRefused) {
  Fields fields(parse_json(R"({"written_as_float": 4096.0, "largest": 9223372036854775807,
                               "next": 9223372036854775808, "huge": 1e65, "half": 2.5,
                               "negative": -1, "ids": [2, 4294967298]})",
                           ""),
                "config.json");
  EXPECT_EQ(fields.require<int>("written_as_float"), 4096);
  EXPECT_EQ(fields.require<std::int64_t>("largest"), 9223372036854775807);
  EXPECT_EQ(fields.require<int>("negative"), -1);
  EXPECT_THAT([&] { fields.require<std::int64_t>("next"); }, Refuses("is not between"));
  EXPECT_THAT([&] { fields.require<std::int64_t>("huge"); }, Refuses("huge: 1e+65 is not between"));
  EXPECT_THAT([&] { fields.require<std::size_t>("negative"); }, Refuses("-1 is not between 0 and"));
  EXPECT_THAT([&] { fields.require<int>("half"); },
              Refuses("config.json: half: 2.5 is not a whole number"));
  EXPECT_THAT([&] { fields.require<std::vector<std::int32_t>>("ids"); },
              Refuses("ids: 4294967298 is not between -2147483648 and 2147483647"));
}

TEST(Process, SaysHowItEnded) {
  EXPECT_EQ(Process("/bin/sh", {"-c", "exit 3"}).wait(), "exited with status 3");
  Process sleeper("/bin/sleep", {"100"});
  EXPECT_TRUE(sleeper.running());
  sleeper.signal(SIGKILL);
  EXPECT_EQ(sleeper.wait(), "was ended by SIGKILL");
}

TEST(Retention, SparesTheNewestAndTheBest) {
  std::vector<v1::Checkpoint> four(4);
  for (int step = 1; step <= 4; ++step) four[step - 1].set_step(step);
  EXPECT_THAT(checkpoints_to_drop(four, 0, 0), ElementsAre());
  EXPECT_THAT(checkpoints_to_drop(four, 2, 0), ElementsAre(1, 2));
  EXPECT_THAT(checkpoints_to_drop(four, 2, 1), ElementsAre(2, 3));
  EXPECT_THAT(checkpoints_to_drop(four, 1, 2), ElementsAre(1, 3));

  four[2].set_model_only(true);
  four[3].set_model_only(true);
  EXPECT_THAT(checkpoints_to_drop(four, 1, 0), ElementsAre(1, 3))
      << "only the second can be resumed";
  EXPECT_THAT(checkpoints_to_drop(four, 2, 0), ElementsAre(1));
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

TEST(Addresses, OnlyLoopbackIsLocal) {
  for (const char* address :
       {"127.0.0.1:1", "127.255.10.199:80", "localhost:0", "[::1]:7", "unix:/a"}) {
    EXPECT_TRUE(rpc::is_local(address)) << address;
  }
  for (const char* address :
       {"127.999.0.1:1", "127.0.0.01:1", "127.0.0.1.example:1", "0.0.0.0:1", "[::]:1"}) {
    EXPECT_FALSE(rpc::is_local(address)) << address;
  }
}

TEST(SocketOwner, IsKnownOnlyWhileTheSocketIsOpen) {
  const Listener listener("127.0.0.1");
  const SocketAddress server = *SocketAddress::of("127.0.0.1", listener.port());
  sockaddr_in address{AF_INET, htons(server.port), {htonl(INADDR_LOOPBACK)}};
  auto* plain = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  std::optional<Descriptor> client(::socket(AF_INET, SOCK_STREAM, 0));
  ASSERT_EQ(::connect(client->get(), plain, size), 0);
  ASSERT_EQ(::getsockname(client->get(), plain, &size), 0);
  const SocketAddress peer = *SocketAddress::of(plain);

  for (const auto ask : {socket_owner, socket_owner_in_proc})
    EXPECT_EQ(ask(peer, server), ::geteuid());
  client.reset();
  for (const auto ask : {socket_owner, socket_owner_in_proc})
    EXPECT_EQ(ask(peer, server), std::nullopt);
}

}  // namespace
}  // namespace hone
