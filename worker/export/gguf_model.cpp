#include "worker/export/gguf_model.h"

#include <map>

#include "worker/export/gguf_settings.h"
#include "worker/export/gguf_tensors.h"
#include "worker/export/gguf_vocabulary.h"

namespace hone::exports {

namespace {

// llama.cpp's mix: six bits for the head, and for the values and the MLP's output in the first and
// the last eighth of the blocks and in every third between.
GgufType type_in_q4_k_m(const GgufTensor& tensor, std::int64_t blocks, bool has_head) {
  if (!tensor.block)
    return tensor.name == (has_head ? "output.weight" : "token_embd.weight") ? GgufType::kQ6K
                                                                             : GgufType::kQ4K;
  const std::int64_t block = *tensor.block;
  const auto is = [&](const char* kind) { return tensor.name.find(kind) != std::string::npos; };
  const bool is_favoured =
      block < blocks / 8 || block >= 7 * blocks / 8 || (block - blocks / 8) % 3 == 2;
  return is_favoured && (is(".attn_v.") || is(".attn_qkv.") || is(".ffn_down")) ? GgufType::kQ6K
                                                                                : GgufType::kQ4K;
}

// The next larger type whose blocks divide the rows.
GgufType type_for_width(GgufType type, std::int64_t width) {
  using enum GgufType;
  while (width % block_of(type).values != 0) type = type == kQ4K ? kQ5 : type == kQ6K ? kQ8 : kF16;
  return type;
}

void add_weights(const MergedWeights& weights, const std::string& type, GgufFile& file,
                 Reporter& reporter) {
  const std::vector<GgufTensor> tensors = list_tensors(weights);
  const bool has_head = std::ranges::count(tensors, "output.weight", &GgufTensor::name) > 0;
  const std::int64_t blocks =
      std::ssize(weights.model_plan().model->architecture().decoder().blocks);
  std::int64_t unsuited = 0;
  for (const GgufTensor& tensor : tensors) {
    const GgufType wanted = tensor.needs_full_precision ? GgufType::kF32
                            : type == "q4_k_m"          ? type_in_q4_k_m(tensor, blocks, has_head)
                                                        : gguf_type_named(type);
    const GgufType possible = type_for_width(wanted, tensor.shape.back());
    unsuited += possible == wanted ? 0 : 1;
    file.add_tensor(tensor.name, tensor.shape, possible,
                    [&weights, tensor] { return tensor.layout(weights.read(*tensor.entry)); });
  }
  if (unsuited > 0 && type == "q8_0")
    reporter.warn("{} matrices stay in f16, as q8_0 needs widths that 32 divides", unsuited);
  if (unsuited > 0 && type != "q8_0")
    reporter.info("{} matrices take more bits, as 256 does not divide their widths", unsuited);
}

}  // namespace

GgufType gguf_type_named(const std::string& type) {
  using enum GgufType;
  return type == "f32" ? kF32 : type == "f16" ? kF16 : type == "bf16" ? kBf16 : kQ8;
}

GgufFile begin_gguf(const arch::Architecture& model, const std::string& type) {
  // llama.cpp's number for a file that is mostly of that type.
  static const std::map<std::string, int> kFileTypes = {
      {"f32", 0}, {"f16", 1}, {"q8_0", 7}, {"q4_k_m", 15}, {"bf16", 32}};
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
  file.set_count("general.file_type", kFileTypes.at(type));
  file.set_count("general.quantization_version", 2);
  return file;
}

void write_gguf(const MergedWeights& weights, const fs::path& text, const std::string& type,
                const fs::path& path, Reporter& reporter) {
  const arch::Architecture& model = weights.model_plan().model->architecture();
  GgufFile file = begin_gguf(model, type);
  describe_settings(model, file, reporter);
  describe_vocabulary(text, model, file, reporter);
  add_weights(weights, type, file, reporter);
  if (model.carries_towers) reporter.info("the file has the text model alone, without any tower");
  file.write(path);
}

}  // namespace hone::exports
