#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "arch/architecture.h"
#include "common/base/json.h"
#include "hone/v1/job_spec.pb.h"

namespace hone::arch {

// PEFT puts this before the name of every tensor in an adapter's file.
inline constexpr const char* kPeftPrefix = "base_model.model.";
inline constexpr const char* kDownSuffix = ".lora_A.weight";
inline constexpr const char* kUpSuffix = ".lora_B.weight";
inline constexpr const char* kMagnitudeSuffix = ".lora_magnitude_vector";
// Despite its name, that tensor has the rows themselves.
inline constexpr const char* kTokenRowsSuffix = ".token_adapter.trainable_tokens_delta";
inline constexpr const char* kBesideTokenRowsSuffix = ".token_adapter.base_layer.weight";

// The tokens whose rows an adapter replaces, by the end of the path of the embeddings or the head.
// No list is empty. A head that is tied has no entry, as it shares the embeddings' rows.
using TrainableTokens = std::map<std::string, std::vector<std::int32_t>>;
TrainableTokens read_trainable_tokens(const Json& adapter_config, const Architecture& model);

// LoRA's scale * B A for one part of a module, or for each of a stack's experts.
struct LoraTerm {
  // Where PEFT has its A and B.
  std::string path;
  std::int64_t rank;
  double scale;
  // A stack's are [experts * rank, inputs] and [outputs, rank * experts].
  std::vector<std::int64_t> down_shape;
  std::vector<std::int64_t> up_shape;
};

// The part of PEFT's LoraConfig that Hone implements.
struct LoraConfig {
  std::int64_t rank = 0;
  double alpha = 0;
  double dropout = 0;
  bool rank_stabilised = false;
  bool is_dora = false;
  // The ends of module paths, or `all-linear`.
  std::vector<std::string> targets;
  // In place of `targets`: a regular expression for whole paths.
  std::optional<std::string> pattern;
  // The ends of the names of routers' and experts' parameters.
  std::vector<std::string> target_parameters;
  // Other ranks and alphas, by regular expressions for the ends of modules' paths.
  Json rank_pattern = Json::object();
  Json alpha_pattern = Json::object();
  std::vector<std::string> modules_to_save;
  TrainableTokens trainable_tokens;
  // The targets name no module of a tower or a projector.
  bool only_in_text = false;
  // A recipe for several families names modules that this one lacks, and PEFT passes over those.
  bool is_from_peft = false;

  // A job's: that of the adapter in the folder if it has one, else its own if it uses LoRA.
  static std::optional<LoraConfig> of_job(const v1::JobSpec& spec, const Architecture& model,
                                          const std::optional<std::filesystem::path>& adapter);
  static LoraConfig from_spec(const v1::JobSpec& spec, const Architecture& model);
  // Refuses, by name, any other setting of PEFT's that changes the mathematics.
  static LoraConfig from_peft(const Json& json);
  // `commit` is empty unless the base is on the Hub.
  Json to_peft(const std::string& base, const std::string& commit, const Architecture& model) const;

  // Refuses a job's name that matches no module, and an adapter that would train nothing.
  void check_modules(const Architecture& model) const;

  // Replaces `all-linear` and regular expressions with the names of the text stacks' linear layers.
  // Where PEFT takes names of modules for those of routers and experts, it moves them among the
  // parameters. `of_job` has done this.
  void write_out_targets(const Architecture& model);
  // For the log of a model with experts: whether the adapter reaches them.
  std::string describe_experts(const Architecture& model) const;

  double scale() const;
  std::int64_t highest_rank() const;
  // Whether that part of the module gets a low-rank term; and whether any part does.
  bool adapts(const Module& module, const Module::Part& part) const;
  bool adapts(const Module& module) const;
  // For a part that it adapts.
  LoraTerm term_for(const Module& module, const Module::Part& part) const;
  // For any linear layer.
  LoraTerm term_for(const std::string& path, std::int64_t outputs, std::int64_t inputs) const;
  // Those whose rows it has for that module; null if it has none.
  const std::vector<std::int32_t>* tokens_of(const Module& module) const;
  // Why it can have no such rows; nothing if it can.
  std::optional<std::string> obstacle_to_token_rows(const Architecture& model) const;
  // Whether `modules_to_save` has it trained whole.
  bool saves(const Module& module) const;
  // Whether it is only low-rank terms in the decoder's blocks, which can share a pass with others.
  bool can_share(const Architecture& model) const;
  // PEFT trains a copy of a saved module, so saving the head or the embeddings unties them.
  bool unties_embeddings(const Architecture& model) const;
};

}  // namespace hone::arch
