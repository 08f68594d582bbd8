// The input is a model's config.json, and after a zero byte an adapter's config.
#include "arch/families/families.h"
#include "arch/lora_config.h"
#include "arch/modules.h"
#include "tests/fuzz/fuzzer.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return hone::fuzz(data, size, [](std::string_view bytes) {
    const auto [config, adapter] = hone::split_in_two(bytes);
    const auto model = hone::arch::parse_architecture(hone::parse_object(config, "config.json"));
    hone::arch::parameter_count(model);
    hone::arch::LoraConfig::from_peft(hone::parse_object(adapter, "adapter_config.json"))
        .check_modules(model);
  });
}
