// The one description of a model: plain values, without LibTorch. A file in families/ makes it from
// a config.json. The trainer builds its layers from it, and the check, the memory plan and the
// exports read the same description.
#pragma once

#include <algorithm>
#include <variant>

#include "arch/layers/attention.h"
#include "arch/layers/cell_attention.h"
#include "arch/layers/convolution.h"
#include "arch/layers/delta_net.h"
#include "arch/layers/experts.h"
#include "arch/layers/image_stacks.h"
#include "arch/layers/mlp.h"
#include "arch/layers/score_head.h"
#include "arch/layers/vision.h"

namespace hone::arch {

// The kinds of layer. Each has `list_modules`, `memory_of` and `products_of` in layers/, and a
// `make_layer` in worker/model/layers/.
using Op =
    std::variant<Attention, CrossAttention, DeltaNet, Mlp, Experts, Convolution, CellAttention>;

// One step of the residual stream: x = after_sum(x + scale * gain * dropout(after(op(before(x))))).
struct Sublayer {
  Op op;
  std::optional<Norm> before;
  std::optional<Norm> after;
  std::optional<Norm> after_sum;
  Dropout dropout;
  double scale = 1;
  // A learnt factor for each value.
  std::optional<BareTensor> gain;
};

struct Block {
  std::vector<Sublayer> sublayers;
  // One number that is never trained, and that multiplies the whole stream at the block's end.
  std::optional<BareTensor> output_scale;
  // It comes first. Its paths are from the stack's.
  std::optional<Downsampling> downsampling;
  // From its stack's `blocks_path`, if that is not its number.
  std::string path;

  // The first sublayer of that kind, which the block must have.
  template <class Kind>
  Sublayer& sublayer() {
    return *std::ranges::find_if(
        sublayers, [](const Sublayer& one) { return std::holds_alternative<Kind>(one.op); });
  }
  template <class Kind>
  Kind& op() {
    return std::get<Kind>(sublayer<Kind>().op);
  }
};

// A further input for each block, as wide as `norm`, made from the tokens and their embeddings:
// (table * sqrt(that width) + norm(projection(embeddings) / sqrt(their width))) / sqrt(2).
struct LayerInputs {
  Embedding table;
  Linear projection;
  Norm norm;
};

// How an encoder or a decoder begins: dropout(norm(tokens * scale + positions + token_types)).
struct TokenInput {
  Embedding tokens;
  // If several stacks share that table, its path from the model's root.
  std::optional<std::string> shared_as;
  double scale = 1;
  // It is rounded to the compute dtype before it multiplies.
  bool rounds_scale = false;
  // A learnt table, and its row for position 0.
  std::optional<Embedding> positions;
  std::int64_t first_position = 0;
  // Fixed sines and cosines in place of such a table.
  bool has_sinusoids = false;
  std::optional<Norm> norm;
  Dropout dropout;
  std::optional<LayerInputs> layer_inputs;
  // A row for the first text of a pair, and perhaps one for the second.
  std::optional<Embedding> token_types;
  // NEFTune's alpha, for the noise on the tokens' rows in training.
  double noise_alpha = 0;
};

// What a job, or its adapter, does to the vocabulary of its base.
struct NewTokens {
  // These rows of the embeddings and of the head start as the mean of those before them. The files
  // may lack them.
  std::int64_t first_fresh = 0;
  std::int64_t end_of_fresh = 0;
  // The tokens whose rows a new adapter trains, in order.
  std::vector<std::int32_t> to_learn;
};

// T5's positions: a learnt value on the scores, for each head and each range of distances.
struct RelativeBias {
  Embedding table;
  // From this distance on, all share a row.
  std::int64_t farthest;
};

// An input, and the blocks that follow it.
struct Stack {
  Role role = Role::kDecoder;
  // From the model's root. Block i is at `path.blocks_path.i`.
  std::string path;
  std::string blocks_path;
  // Its path in the files of a model that is only this stack, from which a new one can be made.
  std::string path_alone;
  std::variant<TokenInput, PatchInput, FeatureInput, QueryInput, DecoderInput> input;
  std::optional<RelativeBias> relative_bias;
  std::vector<Block> blocks;
  std::optional<Norm> final_norm;
  Dropout final_dropout;
  // Files have these, and nothing runs them. The blocks are numbered after `blocks`.
  std::vector<Block> unused_blocks;
  std::vector<std::variant<Linear, Norm, BareTensor>> unused_parts;

  std::string block_path(std::size_t index) const;

  // For a tower.
  const PatchInput& patch_input() const { return std::get<PatchInput>(input); }
  PatchInput& patch_input() { return std::get<PatchInput>(input); }
  // Of its states after so many blocks, and of its features.
  std::int64_t width_after(std::int64_t depth) const;
  std::int64_t feature_width() const;

  // The rest are for a text stack.
  const TokenInput& text_input() const { return std::get<TokenInput>(input); }
  TokenInput& text_input() { return std::get<TokenInput>(input); }
  std::int64_t vocab_size() const { return text_input().tokens.rows; }
  std::int64_t width() const { return text_input().tokens.width; }
  // Of its tokens' table, from the model's root.
  std::string table_path() const;
};

// From the decoder's last states to a logit for each row of its table of tokens.
struct Head {
  std::string path = "lm_head";
  // Its matrix is that table.
  bool is_tied = false;
  // Multiplies the states.
  double input_scale = 1;
  // Added to the logits, and never trained.
  std::optional<BareTensor> bias;
  // Unless it is 0, logits become soft_cap * tanh(logit / soft_cap).
  double soft_cap = 0;
};

// The tokens that a model with an encoder needs.
struct Seq2SeqTokens {
  std::int32_t pad_token;
  // Unset if the decoder starts from the last token of its target.
  std::optional<std::int32_t> decoder_start_token;
};

// How transformers' AutoTokenizer treats a family.
struct TokenizerRules {
  // For files that name no class. Empty means that tokenizer.json is taken as it is.
  std::string default_class;
  // It takes the default even if the files name another.
  bool ignores_named_class = false;
  // The chat template is first looked for in the processor's files.
  bool has_processor = false;
};

// Where a family's files differ from its description.
struct FileRules {
  struct Rename {
    std::string in_files;
    std::string path;
    // Files are written with the path.
    bool is_outdated = false;
  };

  // Starts of tensors' names, or with a dot in front any part of them. The first that fits counts,
  // in reading and in writing.
  std::vector<Rename> renames;
  // Ends of the names of tensors that hold nothing learnt, and are passed over.
  std::vector<std::string> leftovers;
  // Starts of the paths of what Hone does not run, such as the tower of a model that it trains as
  // text. Whatever the files have there goes into each result as it is.
  std::vector<std::string> carried;
  // Starts of the paths of frozen towers that the config names on the Hub. No result has them.
  std::vector<std::string> elsewhere;
  // The keys of the configs within config.json, with the text model's first.
  std::vector<std::string> nested_configs;
  // Whether a saved config says if the head is tied.
  bool saves_tying = true;
  // What else a saved config must say.
  Json config_additions = Json::object();
  // Starts of the paths of other heads than the model's, which are passed over.
  std::vector<std::string> other_heads;

  std::string path_of(const std::string& name_in_files) const;
  std::string name_in_files(const std::string& path) const;
  bool carries(const std::string& path) const;
  bool is_elsewhere(const std::string& path) const;
};

// How llama.cpp runs a family. The export takes sizes and weights from the description itself.
struct GgufRules {
  // Which layers may slide: none, all but every nth, or any.
  enum class Windows { kNone, kPeriodic, kAny };
  // Whether the head may be tied, must be, or must have a matrix of its own.
  enum class Head { kAny, kTied, kOwn };

  std::string architecture;
  Activation activation = Activation::kSilu;
  // An MLP's gate and its neighbour are one tensor.
  bool joins_gate = false;
  Head head = Head::kAny;
  Windows windows = Windows::kNone;
  // Its RoPE turns neighbouring values, where transformers turns a head's halves.
  bool turns_neighbours = false;
  // The types of RoPE that it has, besides `default`.
  std::vector<std::string> rope_types = {"linear", "yarn"};
  bool scales_sliding_rope = true;
  // It always truncates yarn's range. If the published models do not, that gets only a warning.
  bool takes_untruncated_yarn = false;
  // Its own names for tensors, by the usual ones.
  std::map<std::string, std::string> renames;
  // Further keys, without the architecture's prefix: switches, numbers, and lists of whole numbers.
  Json settings = Json::object();
  // Its kind of tokenizer for SentencePiece's pieces, if that follows their merges.
  std::string pieces_by_merges;
  // Special tokens that it must print, as its parser of answers reads them.
  std::vector<std::string> shown_tokens;
  // Why it cannot run this very model; empty if it can.
  std::string obstacle;

  // Says that it runs the family only on a condition, such as `without attention_bias`.
  std::string refusal(std::string_view condition) const;
  // Makes that the obstacle unless the condition holds.
  void require(bool holds, std::string_view condition);
};

struct Architecture {
  // bitsandbytes has already put the stored matrices in 4 bits.
  struct Stored4Bits {
    bool nested;
  };

  std::string model_type;
  // In running order, so the decoder is last. A model that is only an encoder has that in the
  // decoder's place and role.
  std::vector<Stack> stacks;
  Head head;
  // The longest sequence that it was made for.
  std::int64_t context = 0;
  NewTokens new_tokens;
  // Set if it has an encoder; and if it has a tower.
  std::optional<Seq2SeqTokens> seq2seq;
  std::optional<Vision> vision;

  TokenizerRules tokenizer;
  FileRules files;
  std::optional<GgufRules> gguf;
  // What PEFT adapts when it is given no targets.
  std::vector<std::string> peft_targets;
  // PEFT takes the names of the routers and of the experts' pieces for those of linear layers, and
  // so `all-linear` reaches them.
  bool peft_finds_experts = false;
  // The weight of the loss that balances its experts. Unset if it has no such loss.
  std::optional<double> router_aux_loss_coef;
  // Its checkpoint has towers, and none runs. They are among `files.carried`.
  bool carries_towers = false;
  // Its text model is whole without the stacks for images, so a job may do without them.
  bool has_optional_towers = false;
  // Its activations or their gradients go beyond fp16's range.
  bool overflows_fp16 = false;
  std::optional<Stored4Bits> stored_in_4_bits;
  bool has_mxfp4_experts = false;
  // The ends of the paths of modules that never go into 4 bits, or the starts.
  std::vector<std::string> unquantised;

  // Set if transformers has the family as a classifier.
  std::optional<ScoreHead> score_head;
  // That head is the one it runs, and `head` has only the path of its last layer.
  bool gives_scores = false;

  Stack& decoder() { return stacks.back(); }
  const Stack& decoder() const { return stacks.back(); }
  // Null if it has no such stack.
  const Stack* find(Role role) const;

  std::int64_t vocab_size() const { return decoder().vocab_size(); }
  std::int64_t head_outputs() const {
    return gives_scores ? std::ssize(score_head->labels) : vocab_size();
  }
  // Whether no token sees a later one.
  bool is_causal() const;
  // The decoder's layers of one kind.
  template <class Kind>
  std::int64_t count_of() const;
  // The encoder's and the decoder's.
  std::int64_t text_block_count() const;
  // Whether positions come from a table, which makes `context` a hard limit.
  bool limits_positions() const;
  // Whether a sequence of this length has other rotary frequencies than a shorter one, so that the
  // keys in a cache are no longer valid.
  bool switches_rope_at(std::int64_t length) const;
  // Whether a linear layer of a block may be held in 4 bits.
  bool quantises(const std::string& module) const;
  // Drops optional towers and their projectors, whose tensors it then carries.
  void carry_towers();
  // Also makes room for them.
  void take(const NewTokens& tokens);
  // Whether the module has a row for each token: the embeddings, or a head of logits.
  bool is_vocabulary(const Module& module) const;
  // For a tensor of an adapter's file that is the whole of the embeddings or of the head, as PEFT
  // saves them once they are resized: its name in the model. Otherwise nothing.
  std::optional<std::string> vocabulary_tensor(const std::string& name_in_adapter) const;
};

// Calls `visit` with each of the stack's layers of one kind, in running order.
template <class Kind, class Visitor>
void for_each_op(const Stack& stack, const Visitor& visit) {
  for (const Block& block : stack.blocks) {
    for (const Sublayer& sublayer : block.sublayers) {
      if (const Kind* op = std::get_if<Kind>(&sublayer.op)) visit(*op);
    }
  }
}

template <class Kind>
std::int64_t Architecture::count_of() const {
  std::int64_t count = 0;
  for_each_op<Kind>(decoder(), [&](const Kind& /*op*/) { ++count; });
  return count;
}

}  // namespace hone::arch
