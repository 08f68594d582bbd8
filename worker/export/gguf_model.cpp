#include "worker/export/gguf_model.h"

#include <map>

#include "worker/export/gguf_settings.h"
#include "worker/export/gguf_tensors.h"
#include "worker/export/gguf_vocabulary.h"

namespace hone::exports {

void write_gguf(const MergedWeights& weights, const fs::path& text, const std::string& type,
                const fs::path& path, Reporter& reporter) {
  using Type = GgufFile::Type;
  // With llama.cpp's number for a file that is mostly of that type.
  static const std::map<std::string, std::pair<Type, int>> kTypes = {{"f32", {Type::kF32, 0}},
                                                                     {"f16", {Type::kF16, 1}},
                                                                     {"q8_0", {Type::kQ8, 7}},
                                                                     {"bf16", {Type::kBf16, 32}}};
  const arch::Architecture& model = weights.model_plan().model->architecture();
  if (model.gives_scores)
    refuse("GGUF is for models that write text, and this one gives scores; export it as merged");
  if (!model.gguf)
    refuse(
        "GGUF is for decoders that are built as Llama is, and this model is {}; export it as "
        "merged",
        model.model_type);
  if (!model.gguf->obstacle.empty()) refuse("{}", model.gguf->obstacle);

  GgufFile file;
  file.set_text("general.architecture", model.gguf->architecture);
  file.set_count("general.file_type", kTypes.at(type).second);
  file.set_count("general.quantization_version", 2);
  describe_settings(model, file, reporter);
  describe_vocabulary(text, model, file, reporter);
  add_tensors(weights, kTypes.at(type).first, file, reporter);
  if (model.carries_towers) reporter.info("the file has the text model alone, without any tower");
  file.write(path);
}

}  // namespace hone::exports
