#include "worker/train/token_choice.h"

#include "worker/ops/dispatch.h"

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

std::int32_t choose_token(const Tensor& logits, const v1::Generation& settings, double draw) {
  if (settings.temperature() == 0) return logits.argmax().item<std::int32_t>();

  const std::int64_t most = settings.top_k() > 0 ? settings.top_k() : logits.size(0);
  const auto [sorted, tokens] = logits.topk(std::min(most, logits.size(0)));
  const Tensor running = (sorted.to(at::kDouble) / settings.temperature()).softmax(0).cumsum(0);
  std::span totals(running.const_data_ptr<double>(), running.numel());
  const double top_p = settings.has_top_p() ? settings.top_p() : 1;
  const std::size_t enough = std::ranges::lower_bound(totals, top_p) - totals.begin() + 1;
  totals = totals.first(std::min(enough, totals.size()));
  const auto chosen = std::ranges::lower_bound(totals, draw * totals.back());
  return tokens[chosen - totals.begin()].item<std::int32_t>();
}

}  // namespace hone::train
