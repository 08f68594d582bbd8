#include "common/base/hash.h"
#include "common/formats/torch_file.h"
#include "tests/fuzz/fuzzer.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return hone::fuzz(data, size, [](std::string_view bytes) {
    for (const auto& [name, tensor] :
         hone::read_torch_file(hone::put_file("pytorch_model.bin", bytes), bytes)) {
      std::int64_t values = 1;
      for (std::size_t axis = 0; axis < tensor.strides.size(); ++axis)
        values += (tensor.shape[axis] - 1) * tensor.strides[axis];
      const std::int64_t reach =
          tensor.strides.empty() ? tensor.size_bytes()
                                 : hone::TensorHeader{name, tensor.dtype, {values}}.size_bytes();
      if (std::ssize(tensor.bytes) != reach) std::abort();
      hone::sha256(tensor.bytes);
    }
  });
}
