#include "common/base/hash.h"
#include "common/formats/tensor_files.h"
#include "tests/fuzz/fuzzer.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return hone::fuzz(data, size, [](std::string_view bytes) {
    const hone::TensorFiles files(hone::put_file("model.safetensors", bytes).parent_path(),
                                  "model");
    for (const auto& [name, tensor] : files.tensors()) {
      if (std::ssize(tensor.bytes) != tensor.size_bytes() || tensor.bytes.size() > bytes.size())
        std::abort();
      hone::sha256(tensor.bytes);
    }
  });
}
