// The input is a chat template, and after a zero byte a file of rows, which is read in each format.
#include "arch/families/families.h"
#include "data/examples/row_tokenizer.h"
#include "data/files/row_file.h"
#include "tests/fuzz/fuzzer.h"

namespace hone {
namespace {

// Every word is unknown to it.
constexpr const char* kTokenizer =
    R"({"added_tokens": [{"id": 1, "content": "<|im_end|>", "special": true,
  "single_word": false, "lstrip": false, "rstrip": false, "normalized": false}],
  "pre_tokenizer": {"type": "Whitespace"}, "model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}})";

void encode_rows(const data::RowTokenizer& encoder, const v1::JobSpec& spec, const fs::path& file,
                 const char* name) {
  const data::RowFile rows(file, name, spec, encoder.form());
  rows.read([&](std::int64_t number, std::string_view record) {
    if (std::optional<data::Row> row = rows.row(number, record)) encoder.encode(*std::move(row));
    return true;
  });
}

}  // namespace
}  // namespace hone

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const hone::fs::path kModel =
      hone::put_file("tokenizer.json", hone::kTokenizer).parent_path();
  return hone::fuzz(data, size, [&](std::string_view bytes) {
    const auto [source, rows] = hone::split_in_two(bytes);
    hone::v1::JobSpec spec;
    spec.set_chat_template(hone::checked_utf8(source, "chat_template"));
    spec.set_eos_token("<|im_end|>");
    static const auto model = hone::arch::parse_architecture(
        {{"model_type", "llama"}, {"vocab_size", 2}, {"num_hidden_layers", 1}});
    const hone::data::RowTokenizer encoder(kModel, model, spec, {});
    const hone::fs::path file = hone::put_file("rows", rows);
    for (const char* name : {"rows.jsonl", "rows.csv", "rows.parquet"})
      hone::fuzz(data, size,
                 [&](std::string_view) { hone::encode_rows(encoder, spec, file, name); });
  });
}
