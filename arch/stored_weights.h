// A model's weight files, by the paths of its description.
#pragma once

#include <deque>
#include <set>

#include "arch/architecture.h"
#include "arch/lora_config.h"
#include "common/formats/tensor_files.h"

namespace hone::arch {

// The ending of the tensor in which bitsandbytes describes a matrix in 4 bits.
inline constexpr const char* kQuantState = ".quant_state.bitsandbytes__nf4";

// The endings of the two tensors that stand for a stack of experts in MXFP4, and its blocks' size.
inline constexpr const char* kMxfp4Codes = "_blocks";
inline constexpr const char* kMxfp4Scales = "_scales";
inline constexpr std::int64_t kMxfp4Block = 32;

struct WeightFolders {
  fs::path model;
  // That is only the language model of a new one. Its embeddings and its head may have too few
  // rows.
  bool is_language_model = false;
  // Of the towers that it lacks, by their stacks' numbers.
  std::map<std::size_t, fs::path> towers;
  // It has a new model's projectors and aggregator, which are otherwise drawn.
  std::optional<fs::path> connector;
  // An adapter that changes the size of the vocabulary holds the embeddings and the head whole, and
  // they take the place of the base's.
  std::optional<fs::path> adapter_with_vocabulary;
};

// It maps the files, and reads no more than their headers unless it says so.
class StoredWeights {
 public:
  StoredWeights(const WeightFolders& folders, Architecture model);

  // Refuses files that lack a tensor of the description, have one more, or have one of another
  // shape or of no floating-point type.
  void check() const;

  // Null if the files lack it. If the description ties the embeddings and the head, they stand in
  // for each other.
  const StoredTensor* find(const std::string& name) const;
  const StoredTensors& tensors() const { return tensors_; }
  const Architecture& model() const { return model_; }
  // Without an adapter's.
  const StoredTensors& own_tensors() const { return own_; }
  // Those of FileRules::carried, which are among both: their paths, and their names in the files.
  const std::map<std::string, std::string>& carried() const { return carried_; }
  // If the files have a stack of experts as a matrix for each, those in the order of its rows.
  std::vector<TensorHeader> pieces_of(const Module& module) const;
  // The names of those that the adapter replaces.
  const std::set<std::string>& replaced() const { return replaced_; }

  // Whether the files hold a head that differs from the embeddings, whatever the config says. It
  // reads both.
  bool has_own_head() const;
  bool is_in_4_bits(const std::string& weight) const;
  // Whether the files lack the whole module, or only its last rows, because the projector, the head
  // of scores or some tokens are new.
  bool is_new(const Module& module) const;
  bool has_grown(const StoredTensor& stored, const Module& module) const;

  // The same only for the same files on this machine, unchanged, and the same fresh rows.
  std::string identity() const;
  // As MappedFile's.
  void release() const;

 private:
  void add(const std::string& path, StoredTensor stored);
  void add_stack(const fs::path& folder, const Stack& stack);
  void add_connector(const fs::path& folder);
  void take_vocabulary_from(const fs::path& adapter);
  void drop_head_of_other_labels();
  std::string head_name() const { return model_.head.path + ".weight"; }
  bool is_leftover(const std::string& name) const;
  std::vector<std::string> table_names() const;
  // Those that the files may have for it, the likeliest first.
  std::vector<std::string> names_for(const std::string& name) const;
  const StoredTensor* first_of(const std::vector<std::string>& names) const;
  // Its tensors' paths and shapes, as these files should have them.
  std::vector<TensorHeader> tensors_of(const Module& module) const;
  void check_tensor(const Module& module, const TensorHeader& wanted) const;

  Architecture model_;
  bool is_language_model_;
  bool draws_connector_;
  std::deque<TensorFiles> files_;
  StoredTensors tensors_;
  StoredTensors own_;
  std::set<std::string> replaced_;
  std::map<std::string, std::string> carried_;
};

// Refuses an adapter's file whose matrices do not have the model's widths and this rank.
void check_low_rank_shapes(const fs::path& adapter, const Architecture& model,
                           const LoraConfig& lora);

}  // namespace hone::arch
