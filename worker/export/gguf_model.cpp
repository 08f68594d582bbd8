#include "worker/export/gguf_model.h"

#include <map>

#include "worker/export/gguf_vocabulary.h"

namespace hone::exports {
namespace {

using at::Tensor;
using Type = GgufFile::Type;

const arch::GgufRules& rules_of(const arch::Architecture& model) {
  if (!model.gguf)
    refuse(
        "GGUF is for decoders that are built as Llama is, and this model is {}; export it as "
        "merged",
        model.model_type);
  arch::for_each_op<arch::Mlp>(model.decoder(), [](const arch::Mlp& mlp) {
    if (mlp.activation != arch::Activation::kSilu)
      refuse("llama.cpp runs this family only with the activation silu");
  });
  if (!model.gguf->obstacle.empty()) refuse("{}", model.gguf->obstacle);
  return *model.gguf;
}

// GGUF states one size for all blocks.
template <class Kind>
const Kind& first_op(const arch::Architecture& model) {
  const Kind* first = nullptr;
  arch::for_each_op<Kind>(model.decoder(), [&](const Kind& op) { first = first ? first : &op; });
  return *first;
}

// llama.cpp has no window for these families, so it is given no more positions than the window
// spans.
std::int64_t context_of(const arch::Architecture& model, Reporter& reporter) {
  std::int64_t context = model.context;
  arch::for_each_op<arch::Attention>(model.decoder(), [&](const arch::Attention& attention) {
    if (attention.window > 0) context = std::min(context, attention.window);
  });

  if (context < model.context)
    reporter.warn(
        "llama.cpp has no sliding window for this family, so the file's context is {} tokens",
        context);
  return context;
}

void describe_rope(const arch::Architecture& model, const std::string& prefix, GgufFile& file) {
  const arch::Rope& rope = *first_op<arch::Attention>(model).rope;
  const std::string type = rope.scaling["rope_type"];
  const std::int64_t width = rope.rotated_width();
  file.set_count(prefix + "rope.dimension_count", width);
  file.set_number(prefix + "rope.freq_base", rope.theta);
  if (type == "default") return;
  if (std::ranges::count(model.gguf->rope_types, type) == 0)
    refuse("llama.cpp does not have the rope_type {} for this family", type);

  const auto add_divisors = [&](const char* name, const std::vector<float>& frequencies) {
    const Tensor plain = at::pow(rope.theta, at::arange(0, width, 2, at::kDouble) / -width);
    file.add_tensor(name, {width / 2}, Type::kF32,
                    [divisors = plain / at::tensor(frequencies)] { return divisors; });
  };
  if (type == "llama3") return add_divisors("rope_freqs.weight", rope.frequencies);
  if (type == "longrope") {
    add_divisors("rope_factors_long.weight", rope.long_frequencies);
    add_divisors("rope_factors_short.weight", rope.frequencies);
    file.set_count(prefix + "rope.scaling.original_context_length",
                   static_cast<std::int64_t>(rope.original_context));
    file.set_number(prefix + "rope.scaling.attn_factor", rope.amplitude);
    return;
  }
  Fields options(rope.scaling, "config.json: rope");
  const double original = rope.original_context;
  const bool is_usual = options.get("beta_fast", 32.0) == 32 &&
                        options.get("beta_slow", 1.0) == 1 && options.get("truncate", true) &&
                        !options.find<double>("attention_factor") &&
                        !options.find<double>("mscale");
  if (!is_usual) refuse("of yarn's settings, GGUF takes only the factor and the original context");
  file.set_text(prefix + "rope.scaling.type", type);
  file.set_number(prefix + "rope.scaling.factor",
                  options.get("factor", static_cast<double>(model.context) / original));
  if (type == "yarn")
    file.set_count(prefix + "rope.scaling.original_context_length",
                   static_cast<std::int64_t>(original));
}

void describe_shape(const arch::Architecture& model, const std::string& prefix, GgufFile& file,
                    Reporter& reporter) {
  const auto& attention = first_op<arch::Attention>(model);
  for (const auto& [key, count] : std::initializer_list<std::pair<const char*, std::int64_t>>{
           {"context_length", context_of(model, reporter)},
           {"vocab_size", model.vocab_size()},
           {"block_count", model.text_block_count()},
           {"embedding_length", model.decoder().width()},
           {"feed_forward_length", first_op<arch::Mlp>(model).down.inputs},
           {"attention.head_count", attention.heads},
           {"attention.head_count_kv", attention.kv_heads},
           {"attention.key_length", attention.head_dim},
           {"attention.value_length", attention.head_dim}}) {
    file.set_count(prefix + key, count);
  }
  file.set_number(prefix + "attention.layer_norm_rms_epsilon", model.decoder().final_norm->epsilon);
  describe_rope(model, prefix, file);
}

// A model that has a GGUF form is a decoder alone, so its units are its blocks.
std::string name_in_gguf(const MergedWeights::Entry& entry) {
  const std::size_t unit = entry.module->unit;
  return fmt::format("{}{}.{}", unit > 0 ? fmt::format("blk.{}.", unit - 1) : "",
                     entry.module->parts[entry.part].gguf_name, arch::last_part(entry.name));
}

// transformers turns a head's first half against its second, and llama.cpp's Llama turns
// neighbours.
Tensor with_halves_interleaved(const Tensor& rows, std::int64_t head_dim) {
  return rows.unflatten(0, {-1, 2, head_dim / 2}).transpose(1, 2).flatten(0, 2);
}

}  // namespace

void write_gguf(const MergedWeights& weights, const fs::path& text, const std::string& type,
                const fs::path& path, Reporter& reporter) {
  // With llama.cpp's number for a file that is mostly of that type.
  static const std::map<std::string, std::pair<Type, int>> kTypes = {{"f32", {Type::kF32, 0}},
                                                                     {"f16", {Type::kF16, 1}},
                                                                     {"q8_0", {Type::kQ8, 7}},
                                                                     {"bf16", {Type::kBf16, 32}}};
  const arch::Architecture& model = weights.model_plan().model->architecture();
  const std::string architecture = rules_of(model).architecture;
  GgufFile file;
  file.set_text("general.architecture", architecture);
  file.set_count("general.file_type", kTypes.at(type).second);
  file.set_count("general.quantization_version", 2);
  describe_shape(model, architecture + ".", file, reporter);
  describe_vocabulary(text, model, file, reporter);

  std::int64_t unsuited = 0;
  for (const MergedWeights::Entry& entry : weights.entries()) {
    Type stored = entry.shape.size() == 1 ? Type::kF32 : kTypes.at(type).first;
    if (stored == Type::kQ8 && entry.shape.back() % GgufFile::kQ8Block != 0) {
      stored = Type::kF16;
      ++unsuited;
    }
    const std::string name = name_in_gguf(entry);
    const bool turns = model.gguf->turns_neighbours && (name.find("attn_q.") != std::string::npos ||
                                                        name.find("attn_k.") != std::string::npos);
    file.add_tensor(name, entry.shape, stored, [&, turns] {
      return turns ? with_halves_interleaved(weights.read(entry),
                                             first_op<arch::Attention>(model).head_dim)
                   : weights.read(entry);
    });
  }
  if (unsuited > 0)
    reporter.warn("{} matrices stay in f16, as q8_0 needs widths that 32 divides", unsuited);
  file.write(path);
}

}  // namespace hone::exports
