#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "arch/architecture.h"
#include "common/base/json.h"
#include "hone/v1/job_spec.pb.h"

namespace hone::arch {

// The part of PEFT's LoraConfig that Hone implements.
struct LoraConfig {
  std::int64_t rank = 0;
  double alpha = 0;
  double dropout = 0;
  bool rank_stabilised = false;
  // The ends of module paths, or `all-linear`.
  std::vector<std::string> targets;
  // In place of `targets`: a regular expression for whole paths.
  std::optional<std::string> pattern;
  std::vector<std::string> modules_to_save;
  // The targets name no module of a tower or a projector.
  bool only_in_language_model = false;
  // A recipe for several families names modules that this one lacks, and PEFT passes over those.
  bool is_from_peft = false;

  // A job's: that of the adapter in the folder if it has one, else its own if it uses LoRA.
  static std::optional<LoraConfig> of_job(const v1::JobSpec& spec, const ModelConfig& model,
                                          const std::optional<std::filesystem::path>& adapter);
  static LoraConfig from_spec(const v1::JobSpec& spec, const ModelConfig& model);
  // Refuses, by name, any other setting of PEFT's that changes the mathematics.
  static LoraConfig from_peft(const Json& json);
  // `commit` is empty unless the base is on the Hub.
  Json to_peft(const std::string& base, const std::string& commit, const ModelConfig& model) const;

  // Refuses a job's name that matches no module, and an adapter that would train nothing.
  void check_modules(const ModelConfig& model) const;

  double scale() const;
  // Of a module's path. `all-linear` takes those in the blocks.
  bool adapts(const std::string& module, bool in_block) const;
  bool saves(const std::string& module) const;
  // PEFT trains a copy of a saved module, so saving the head or the embeddings unties them.
  bool unties_embeddings() const;
};

// By whole parts, so that `proj` is no end of `self_attn.q_proj`.
bool path_ends_with(const std::string& path, const std::string& end);
// The same, and in a tower or a projector also by a module that holds it.
bool is_saved_as(const std::string& module, const std::string& name);

}  // namespace hone::arch
