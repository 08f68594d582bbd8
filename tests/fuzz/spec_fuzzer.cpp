// The input is a job file, and then flags, with a zero byte before each.
#include <absl/strings/str_split.h>

#include "common/spec/parse.h"
#include "common/spec/resolve.h"
#include "tests/fuzz/fuzzer.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return hone::fuzz(data, size, [](std::string_view bytes) {
    std::vector<std::string> arguments = absl::StrSplit(std::string(bytes), absl::ByChar('\0'));
    arguments.front() = hone::put_file("job.yaml", arguments.front());
    hone::v1::Job job;
    *job.mutable_spec() = hone::spec::parse(arguments).spec;
    hone::spec::resolve(job);
  });
}
