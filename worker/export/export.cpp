#include "worker/export/export.h"

#include <ranges>

#include "common/base/text.h"
#include "data/prepare/report.h"
#include "worker/export/gguf_adapter.h"
#include "worker/export/gguf_model.h"
#include "worker/export/modelfile.h"

namespace hone::exports {
namespace {

// transformers' usual limit.
constexpr std::int64_t kShardBytes = 5'000'000'000;

void write_folder(const MergedWeights& weights, at::ScalarType dtype, const fs::path& folder) {
  const models::BaseWeights& base = *weights.model_plan().base;
  const arch::FileRules& files = weights.model_plan().model->architecture().files;
  std::vector<TensorHeader> headers;
  std::vector<std::function<at::Tensor()>> readers;
  at::Tensor whole;
  for (const MergedWeights::Entry& entry : weights.entries()) {
    if (files.is_elsewhere(entry.name)) continue;
    // Experts are written as the base has them. Their pieces are asked for in order.
    std::vector<TensorHeader> pieces = base.stored().pieces_of(*entry.module);
    if (pieces.empty()) pieces = {{entry.name, "", entry.shape}};
    for (std::int64_t index = 0; const TensorHeader& piece : pieces) {
      headers.push_back({files.name_in_files(piece.name), models::stored_name(dtype), piece.shape});
      readers.emplace_back([&, index = index++, count = std::ssize(pieces)] {
        if (index == 0)
          whole = rounded(weights.read(entry), dtype, files.name_in_files(entry.name));
        return (index + 1 < count ? whole : std::exchange(whole, {})).view({count, -1})[index];
      });
    }
  }
  for (const std::string& path : base.stored().carried() | std::views::keys) {
    headers.push_back(base.header_of_carried(path));
    readers.emplace_back([&] { return weights.read_carried(path).contiguous(); });
  }
  at::Tensor held;
  write_tensors(folder, "model", headers, kShardBytes, [&](std::size_t index) {
    held.reset();
    held = readers[index]();
    return models::bytes_in(held);
  });
  write_json(folder / "config.json", weights.model_plan().config_for(dtype, weights.is_tied()));
}

}  // namespace

void run_export(const Task& task, Reporter& reporter) {
  const at::NoGradGuard no_gradients;
  const v1::Conversion& conversion = task.job().conversion();
  const MergedWeights weights(task);
  weights.model_plan().check_base(
      task, [&] { return weights.model_plan().base->whole_hash(); }, reporter);
  const fs::path text = data::text_files_path(task.prepared_dir());
  const fs::path folder = task.output_dir();
  if (conversion.format() == "gguf_adapter") {
    write_gguf_adapter(weights, conversion.type(), folder / "model.gguf");
    return reporter.info("wrote the adapter in {}", format_bytes(size_on_disk(folder)));
  }
  if (conversion.format() != "merged") {
    write_gguf(weights, text, conversion.type(), folder / "model.gguf", reporter);
    if (conversion.format() == "ollama")
      write_file(folder / "Modelfile",
                 make_modelfile(text, weights.model_plan().model->architecture(), reporter));
  } else {
    write_folder(weights,
                 conversion.type().empty() ? weights.model_plan().base->dtype()
                                           : dtype_named(conversion.type()),
                 task.output_dir());
    fs::copy(text, task.output_dir(), fs::copy_options::recursive);
  }
  reporter.info("wrote {} in {}", counted(std::ssize(weights.entries()), "tensor"),
                format_bytes(size_on_disk(task.output_dir())));
}

}  // namespace hone::exports
