// The parts that layers are described with, and the flat list of modules that they add up to.
//
// Paths are those of transformers' module tree. Within a description, a path is relative to the
// block or the stack that holds the part.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace hone::arch {

// What a stack of blocks is for. Each role is frozen or trained, and has its learning rate, apart
// from the others.
enum class Role { kTower, kProjector, kAggregator, kEncoder, kDecoder };

constexpr bool is_text(Role role) { return role >= Role::kEncoder; }
// Such as `tower`. Checkpoints store it.
const char* name_of(Role role);

enum class Activation { kSilu, kGelu, kGeluTanh, kQuickGelu, kRelu, kTanh };

// One matrix product. Modules that read the same input, such as the query, key and value
// projections, are parts of one Linear, and their outputs lie side by side.
struct Linear {
  struct Part {
    std::string path;
    std::int64_t outputs;
  };

  std::vector<Part> parts;
  std::int64_t inputs = 0;
  bool has_bias = false;
  // Files hold it as [inputs, outputs], as GPT-2's do.
  bool transposed = false;
  // For a convolution: the shape that files give the `inputs` weights of one output.
  std::vector<std::int64_t> filter;
  // It is a parameter and no module, so its name does not end in `.weight`.
  bool has_bare_name = false;
  // Each part clamps its input and its output, to the kClipBounds that lie beside it.
  bool is_clipped = false;

  std::int64_t outputs() const;
  double size() const { return static_cast<double>(inputs) * outputs(); }
};

inline constexpr std::array kClipBounds = {"input_min", "input_max", "output_min", "output_max"};

// A linear layer of one part, with a bias.
Linear biased(const std::string& path, std::int64_t inputs, std::int64_t outputs);
// One whose stride is its size, or that is depthwise.
Linear convolution(const std::string& path, std::int64_t outputs,
                   const std::vector<std::int64_t>& filter, bool has_bias = true);

// RMSNorm, or if it centres its input LayerNorm.
struct Norm {
  std::string path;
  std::int64_t width = 0;
  double epsilon = 0;
  bool has_bias = false;
  // Added to the weight. Where it is 1, a new weight is zeros.
  double offset = 0;
  bool centres = has_bias;
};

// A matrix for each expert of a mixture, as one parameter whose path does not end in `.weight`.
struct StackedLinear {
  std::string path;
  std::int64_t experts = 0;
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
  // Files may instead give each expert linear layers of these names, which share its outputs.
  std::vector<std::string> pieces;
  // Files hold it as [experts, inputs, outputs].
  bool transposed = false;

  double size_of_one() const { return static_cast<double>(inputs) * outputs; }
};

struct Embedding {
  std::string path;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  // This row gets no gradient from the look-up.
  std::optional<std::int64_t> padding_index;
  // If set, it is a bare tensor of this shape in files.
  std::vector<std::int64_t> shape;
};

// A parameter that is no module of its own, so its path does not end in `.weight`.
struct BareTensor {
  std::string path;
  std::vector<std::int64_t> shape;
  // Of the normal distribution that a new one is drawn from.
  double deviation = 0;
};

struct Dropout {
  // It seeds the mask, so a resume is exact only while it stays the same.
  std::string path;
  double probability = 0;
};

// One entry of a model's list of weights, with whole paths. Loading, LoRA, the memory plan and the
// exports all read this list.
struct Module {
  // A router is a linear layer to Hone, but only a parameter to PEFT and bitsandbytes.
  enum class Kind {
    kEmbedding,
    kNorm,
    kLinear,
    kConvolution,
    kHead,
    kBareTensor,
    kRouter,
    kExperts
  };
  struct Part {
    std::string path;
    std::int64_t rows;
  };

  Kind kind;
  // Only a linear layer has several.
  std::vector<Part> parts;
  // 0 for a vector.
  std::int64_t columns = 0;
  bool has_bias = false;
  // Files have its last two axes swapped.
  bool transposed = false;
  // As files have it, if that is neither [rows, columns] nor [rows].
  std::vector<std::int64_t> shape;
  // As in Linear, and in BareTensor.
  bool has_bare_name = false;
  bool is_clipped = false;
  double deviation = 0;
  // Other paths that files may have for it.
  std::vector<std::string> aliases;
  // As in StackedLinear. Its rows are those of all experts.
  std::int64_t experts = 1;
  std::vector<std::string> pieces;

  Role role = Role::kDecoder;
  // Ranks gather and sum a unit's weights together. Unit 0 is what the text stacks have outside
  // their blocks. The others follow in running order; see StackUnits.
  std::size_t unit = 0;
  // Its input is the encoder's output, and not its own block's states.
  bool reads_source = false;
  // Files have it, but nothing runs it, such as the end of a vision tower.
  bool is_unused = false;
  // It is never trained.
  bool is_constant = false;
  // It is zero if the files lack it.
  bool is_optional = false;
  // A head whose matrix is the decoder's embeddings.
  bool is_tied = false;
  // It is part of a head of scores, which a job may make anew.
  bool in_score_head = false;

  const std::string& path() const { return parts.front().path; }
  bool is_product() const {
    return kind == Kind::kLinear || kind == Kind::kHead || kind == Kind::kRouter;
  }
  // What `all-linear` adapts, and what 4 bits and FP8 are for.
  bool is_text_linear() const { return kind == Kind::kLinear && is_text(role); }
  // The name of a part's weight, as a parameter.
  std::string weight_name(const Part& part) const {
    return has_bare_name ? part.path : part.path + ".weight";
  }
  bool in_text_block() const { return unit > 0 && is_text(role); }
};

// `prefix.path`, or the one that is not empty.
std::string join_path(const std::string& prefix, const std::string& path);
// What follows the last dot, and what comes before it.
std::string last_part(const std::string& path);
std::string parent_of(const std::string& path);

// By whole parts, so that `proj` is no end of `self_attn.q_proj`.
bool path_ends_with(const std::string& path, const std::string& end);
bool ends_with_any(const std::string& path, const std::vector<std::string>& ends);

// Appends parts to a list, as modules of one place in a model. The list must outlive it, and a
// reference that `add` returns is valid until the next call.
class ModuleLister {
 public:
  ModuleLister(std::vector<Module>& list, std::string prefix, Role role, std::size_t unit,
               bool is_unused = false)
      : list_(&list), prefix_(std::move(prefix)), role_(role), unit_(unit), is_unused_(is_unused) {}

  // The same place, for paths that start at the model's root.
  ModuleLister from_root() const { return {*list_, "", role_, unit_, is_unused_}; }

  Module& add(const Linear& linear) const;
  Module& add(const Norm& norm) const;
  Module& add(const Embedding& embedding) const;
  Module& add(const BareTensor& tensor) const;
  Module& add(const StackedLinear& stack) const;

 private:
  Module& append(Module module) const;

  std::vector<Module>* list_;
  std::string prefix_;
  Role role_;
  std::size_t unit_;
  bool is_unused_;
};

}  // namespace hone::arch
