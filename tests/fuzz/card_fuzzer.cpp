// The input is a data set's card, and after a zero byte the names of its files, one a line.
#include <absl/strings/str_split.h>

#include "common/hub/splits.h"
#include "tests/fuzz/fuzzer.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return hone::fuzz(data, size, [](std::string_view bytes) {
    const auto [card, names] = hone::split_in_two(bytes);
    hone::hub::find_splits(absl::StrSplit(names, '\n'), card, {});
  });
}
