// The input is a Job as a client sends it.
#include "server/placement.h"
#include "server/submission.h"
#include "tests/fuzz/fuzzer.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const hone::server::SecretKey kKey(hone::put_file("key", std::string(32, 'k')));
  const google::protobuf::LogSilencer about_bad_text;
  hone::v1::Job job;
  if (!job.ParseFromArray(data, static_cast<int>(size))) return -1;
  return hone::fuzz(data, size, [&](std::string_view) {
    hone::server::needs_of(hone::server::check_submission(job, std::nullopt, kKey).record.job());
  });
}
