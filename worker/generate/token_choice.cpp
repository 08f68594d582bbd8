#include "worker/generate/token_choice.h"

#include "worker/ops/transfer.h"

namespace hone::train {
namespace {

using at::Tensor;
using Tokens = std::vector<std::int32_t>;

bool ends_with(Ids tokens, Ids end) {
  return end.size() <= tokens.size() && std::ranges::equal(tokens.last(end.size()), end);
}

Tokens banned_after(const Growing& sequence, const data::Decoding& decoding) {
  const Ids tokens = sequence.tokens;
  const std::int64_t length = std::ssize(tokens);
  Tokens banned = decoding.suppress_tokens;
  const auto ban = [&](const Tokens& more) {
    banned.insert(banned.end(), more.begin(), more.end());
  };
  const std::int64_t forced =
      length <= 2 && sequence.prompt_length == 1 && !decoding.forced_bos_token.empty() ? 1 : 0;
  if (length == sequence.prompt_length + forced) ban(decoding.begin_suppress_tokens);
  if (length < decoding.min_length || length - sequence.prompt_length < decoding.min_new_tokens)
    ban(decoding.end_tokens);
  for (const Tokens& word : decoding.bad_words) {
    if (ends_with(tokens, Ids(word).first(word.size() - 1))) banned.push_back(word.back());
  }
  const std::int64_t size = decoding.no_repeat_ngram_size;
  for (std::int64_t first = 0; size > 0 && first + size <= length; ++first) {
    if (ends_with(tokens, tokens.subspan(first, size - 1)))
      banned.push_back(tokens[first + size - 1]);
  }
  return banned;
}

Ids forced_after(const Growing& sequence, const data::Decoding& decoding) {
  const std::int64_t length = std::ssize(sequence.tokens);
  if (length == sequence.length_limit - 1 && !decoding.forced_eos_tokens.empty())
    return decoding.forced_eos_tokens;
  return length == 1 ? Ids(decoding.forced_bos_token) : Ids();
}

}  // namespace

void steer_(const Tensor& scores, const std::vector<Growing>& sequences,
            const data::Decoding& decoding) {
  // Pairs of a row and a token, but for the rows that are closed to all but what is forced.
  Tokens repeated;
  Tokens banned;
  Tokens forced;
  Tokens closed;
  for (std::int32_t row = 0; const Growing& sequence : sequences) {
    const auto add = [&](Tokens& to, Ids tokens) {
      for (const std::int32_t token : tokens) to.insert(to.end(), {row, token});
    };
    if (decoding.repetition_penalty != 1) add(repeated, sequence.tokens);
    add(banned, banned_after(sequence, decoding));
    add(forced, forced_after(sequence, decoding));
    if (!forced_after(sequence, decoding).empty()) closed.push_back(row);
    ++row;
  }
  const ops::Tensors sent = ops::send_together({repeated, banned, forced, closed}, scores.device());
  const auto places = [&](const Tensor& pairs) {
    const ops::Tensors halves = pairs.to(at::kLong).view({-1, 2}).unbind(1);
    return halves[0] * scores.size(1) + halves[1];
  };
  const Tensor flat = scores.view(-1);
  if (!repeated.empty()) {
    const Tensor old = flat.index_select(0, places(sent[0]));
    flat.index_copy_(
        0, places(sent[0]),
        at::where(old < 0, old * decoding.repetition_penalty, old / decoding.repetition_penalty));
  }
  if (!banned.empty()) flat.index_fill_(0, places(sent[1]), -INFINITY);
  if (closed.empty()) return;
  scores.index_fill_(0, sent[3].to(at::kLong), -INFINITY);
  flat.index_fill_(0, places(sent[2]), 0);
}

Tensor sample_tokens(const ops::KernelPlan& plan, const Tensor& logits,
                     const v1::Generation& settings, const std::vector<double>& draws) {
  const std::int64_t vocabulary = logits.size(1);
  const std::int64_t most =
      settings.top_k() > 0 ? std::min<std::int64_t>(settings.top_k(), vocabulary) : vocabulary;
  const at::ScalarType wide = ops::sum_dtype(plan);
  const Tensor sent =
      at::tensor(draws).to(wide).to(logits.device(), /*non_blocking=*/true).unsqueeze(1);
  const std::int64_t rows = std::max<std::int64_t>(plan.piece_values() / vocabulary, 1);
  ops::Tensors chosen;
  for (std::int64_t first = 0; first < logits.size(0); first += rows) {
    const auto [sorted, tokens] = logits.slice(0, first, first + rows).topk(most);
    const Tensor totals = (sorted.to(wide) / settings.temperature()).softmax(1).cumsum(1);
    const auto first_to_reach = [&](const auto& mass) {
      return totals.lt(mass).sum(1, true).clamp_max(most - 1);
    };
    const Tensor kept =
        totals.gather(1, first_to_reach(settings.has_top_p() ? settings.top_p() : 1));
    chosen.push_back(tokens.gather(1, first_to_reach(kept * sent.slice(0, first, first + rows))));
  }
  return at::cat(chosen);
}

}  // namespace hone::train
