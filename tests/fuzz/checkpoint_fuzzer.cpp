// The input is resume_state.json, a zero byte and manifest.json.
#include "common/formats/checkpoint_folder.h"
#include "tests/fuzz/fuzzer.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return hone::fuzz(data, size, [](std::string_view bytes) {
    const std::size_t split = std::min(bytes.find('\0'), bytes.size());
    hone::put_file("manifest.json", bytes.substr(std::min(split + 1, bytes.size())));
    const hone::fs::path folder =
        hone::put_file("resume_state.json", bytes.substr(0, split)).parent_path();
    hone::is_interim_checkpoint(folder);
    hone::verify_checkpoint(folder);
  });
}
