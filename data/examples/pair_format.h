// How a source and its target become tokens, for a model with an encoder.
#pragma once

#include "arch/architecture.h"
#include "data/examples/token_file.h"
#include "data/tokenizers/any_tokenizer.h"
#include "hone/v1/job_spec.pb.h"

namespace hone::data {

// In tokens, with the special ones. Refuses one beyond the model's positions.
struct PairLimits {
  std::int64_t source;
  std::int64_t target;
  std::int64_t held_out_target;

  PairLimits(const arch::Architecture& model, const v1::JobSpec& spec);
  // Of an example.
  std::int64_t whole() const { return source + 1 + std::max(target, held_out_target); }
};

// Each family's rule:
//
//              a source             a target             the decoder starts from
//   Marian, T5 text </s>            text </s>            <pad>
//   BART       <s> text </s>        <s> text </s>        </s>
//   mBART      text </s> language   text </s> language   the target's language
//   mBART-50   language text </s>   language text </s>   </s>
//
// Safe to share between threads.
class PairFormat {
 public:
  using Ids = std::vector<std::int32_t>;

  // `folder` may lack a tokenizer, which token ids do not need.
  PairFormat(const fs::path& folder, const arch::Architecture& model, const v1::JobSpec& spec);

  // Each cuts to its limit, and then sets `is_cut`. Text keeps its special tokens.
  Ids source(const std::string& text, bool& is_cut) const;
  Ids target(const std::string& text, bool held_out, bool& is_cut) const;
  Ids source(const std::vector<std::int64_t>& ids, bool& is_cut) const;
  Ids target(std::vector<std::int64_t> labels, bool held_out, bool& is_cut) const;
  TokenizedRow join(const Ids& source, const Ids& labels) const;
  // Whether they hold the token for what the tokenizer cannot spell.
  bool has_unknown(const Ids& ids, AnyTokenizer::Side side) const;

  // Puts the job's languages into a folder's tokenizer and generation settings, so that it
  // translates between them wherever it is loaded.
  void note_languages(const fs::path& folder) const;

 private:
  struct Frame {
    Ids before;
    Ids after;
  };

  Frame frame_for(const std::string& language, const char* key) const;
  // For a tokenizer of none of the families' classes.
  Frame stored_frame() const;
  std::vector<std::int64_t> framed(const std::string& text, AnyTokenizer::Side side,
                                   std::int64_t limit, bool& is_cut) const;

  arch::Architecture model_;
  PairLimits limits_;
  AnyTokenizer tokenizer_;
  bool has_languages_ = false;
  bool has_start_token_ = false;
  bool is_mbart50_ = false;
  std::string source_language_;
  std::string target_language_;
  std::string forced_token_;
  // By side; -1 without one.
  std::map<AnyTokenizer::Side, std::int32_t> unknown_;
  Frame source_frame_;
  Frame target_frame_;
};

}  // namespace hone::data
