#include "worker/export/export.h"

#include "common/base/text.h"
#include "data/prepare/report.h"
#include "worker/export/gguf_model.h"

namespace hone::exports {
namespace {

// transformers' usual limit.
constexpr std::int64_t kShardBytes = 5'000'000'000;

void write_folder(const MergedWeights& weights, at::ScalarType dtype, const fs::path& folder) {
  std::vector<TensorHeader> headers;
  for (const MergedWeights::Entry& entry : weights.entries())
    headers.push_back({weights.model_plan().model->architecture().files.name_in_files(entry.name),
                       models::stored_name(dtype), entry.shape});
  at::Tensor held;
  write_tensors(folder, "model", headers, kShardBytes, [&](std::size_t index) {
    held.reset();
    held = rounded(weights.read(weights.entries()[index]), dtype, headers[index].name);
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
  if (conversion.format() == "gguf") {
    write_gguf(weights, text, conversion.type(), fs::path(task.output_dir()) / "model.gguf",
               reporter);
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
