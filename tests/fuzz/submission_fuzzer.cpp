// The input is a Job as a client sends it.
#include "server/base/placement.h"
#include "server/service/submission.h"
#include "tests/fuzz/fuzzer.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const hone::server::SecretKey kKey(hone::put_file("key", std::string(32, 'k')));
  const google::protobuf::LogSilencer about_bad_text;
  hone::v1::Job job;
  if (!job.ParseFromArray(data, static_cast<int>(size))) return -1;
  return hone::fuzz(data, size, [&](std::string_view) {
    // Every `job:ID` stands for the same job, once it has succeeded.
    hone::server::Ancestor ancestor{.checkpoint = hone::v1::Checkpoint()};
    hone::v1::Job& earlier = *ancestor.record.mutable_job() = job;
    earlier.set_name("jobs/1");
    earlier.set_state(hone::v1::Job::SUCCEEDED);
    *earlier.mutable_result() = job.inputs();
    const auto find = [&](const hone::spec::JobReference&) { return ancestor; };
    hone::server::needs_of(hone::server::check_submission(job, find, kKey).record.job());
  });
}
