#include "worker/generate/token_choice.h"

#include "worker/ops/random.h"
#include "worker/ops/sampling.h"
#include "worker/ops/transfer.h"

namespace hone::train {
namespace {

using at::Tensor;
using Tokens = std::vector<std::int32_t>;

using Searches = std::vector<Search*>;
using Choices = std::vector<std::vector<Candidate>>;

// A sequence that is about to get a token.
struct Growing {
  // With the prompt, or the decoder's start.
  Ids tokens;
  std::int64_t prompt_length;
  std::int64_t length_limit;
};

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

// Applies the penalties, bans and forced tokens of each search to its rows of fp32 scores.
void steer_(const Tensor& scores, const Searches& searches) {
  // Pairs of a row and a token, but for the rows that are closed to all but what is forced.
  Tokens repeated;
  Tokens banned;
  Tokens forced;
  Tokens closed;
  // The bits of a float for each of `repeated`.
  Tokens penalties;
  for (std::int32_t row = 0; const Search* search : searches) {
    const data::Decoding& decoding = search->decoding();
    const auto add = [&](Tokens& to, Ids tokens) {
      for (const std::int32_t token : tokens) to.insert(to.end(), {row, token});
    };
    for (const Beam& beam : search->beams()) {
      const Growing sequence{beam.tokens, std::ssize(search->start()), search->length_limit()};
      if (decoding.repetition_penalty != 1) add(repeated, beam.tokens);
      penalties.resize(repeated.size() / 2, std::bit_cast<std::int32_t>(
                                                static_cast<float>(decoding.repetition_penalty)));
      add(banned, banned_after(sequence, decoding));
      add(forced, forced_after(sequence, decoding));
      if (!forced_after(sequence, decoding).empty()) closed.push_back(row);
      ++row;
    }
  }
  if (repeated.empty() && banned.empty() && closed.empty()) return;
  const ops::Tensors sent =
      ops::send_together({repeated, banned, forced, closed, penalties}, scores.device());
  const auto places = [&](const Tensor& pairs) {
    const ops::Tensors halves = pairs.to(at::kLong).view({-1, 2}).unbind(1);
    return halves[0] * scores.size(1) + halves[1];
  };
  const Tensor flat = scores.view(-1);
  if (!repeated.empty()) {
    const Tensor old = flat.index_select(0, places(sent[0]));
    const Tensor penalty = sent[4].view(at::kFloat);
    flat.index_copy_(0, places(sent[0]), at::where(old < 0, old * penalty, old / penalty));
  }
  if (!banned.empty()) flat.index_fill_(0, places(sent[1]), -INFINITY);
  if (closed.empty()) return;
  scores.index_fill_(0, sent[3].to(at::kLong), -INFINITY);
  flat.index_fill_(0, places(sent[2]), 0);
}

[[noreturn]] void fail_for_logits(const ops::KernelPlan& plan) {
  fail(Code::kFailedPrecondition, "the logits are not finite{}",
       plan.dtype == arch::Dtype::kFp16 ? " in fp16; use bf16 or fp32" : "");
}

ops::SamplingRule rule_of(const Search& search) {
  const v1::Generation& settings = search.decoding().sampling;
  return {
      static_cast<float>(settings.temperature()), settings.top_k(),
      static_cast<float>(settings.has_top_p() ? settings.top_p() : 1),
      static_cast<float>(settings.min_p()),
      static_cast<std::int32_t>(ops::derive(search.request().seed, search.answer().tokens.size()))};
}

// `most` is the most of the likeliest tokens that any search asks for.
void add_chances(const Tensor& log_probs, const Tensor& chosen, std::int64_t most,
                 const Searches& searches, Choices& choices) {
  const Tensor on_device =
      at::cat({chosen.to(at::kLong).unsqueeze(1), std::get<1>(log_probs.topk(most))}, 1);
  const Tensor values = log_probs.gather(1, on_device).cpu();
  const Tensor tokens = on_device.cpu();
  for (std::int64_t row = 0; row < std::ssize(searches); ++row) {
    const v1::Generation& settings = searches[row]->decoding().sampling;
    const std::int64_t count =
        settings.has_logprobs() ? 1 + std::min<std::int64_t>(settings.logprobs(), most) : 0;
    for (std::int64_t rank = 0; rank < count; ++rank)
      choices[row].front().chances.push_back(
          {static_cast<std::int32_t>(tokens.accessor<std::int64_t, 2>()[row][rank]),
           values.accessor<float, 2>()[row][rank]});
  }
}

Choices sample_each(const ops::KernelPlan& plan, const Tensor& scores, const Searches& searches) {
  std::vector<ops::SamplingRule> rules;
  std::optional<std::int64_t> most_chances;
  for (const Search* search : searches) {
    rules.push_back(rule_of(*search));
    if (const v1::Generation& settings = search->decoding().sampling; settings.has_logprobs())
      most_chances = std::max<std::int64_t>(most_chances.value_or(0), settings.logprobs());
  }
  const Tensor log_probs = most_chances ? scores.log_softmax(1) : Tensor();
  steer_(scores, searches);
  const Tensor chosen = ops::sample(plan, scores, rules);
  const Tensor on_host = chosen.cpu();
  Choices choices;
  for (const std::int32_t token :
       std::span(on_host.const_data_ptr<std::int32_t>(), searches.size())) {
    if (token < 0) fail_for_logits(plan);
    choices.emplace_back().push_back({.token = token});
  }
  if (most_chances)
    add_chances(log_probs, chosen, std::min(*most_chances, scores.size(1)), searches, choices);
  return choices;
}

Choices rank_for_beams(const ops::KernelPlan& plan, const Tensor& logits,
                       const Searches& searches) {
  Tensor scores = logits.log_softmax(1);
  steer_(scores, searches);
  std::int64_t most = 0;
  for (std::int64_t row = 0; const Search* search : searches) {
    const Tensor own = scores.narrow(0, row, std::ssize(search->beams()));
    if (search->decoding().renormalize_logits) own.copy_(own.log_softmax(1));
    most = std::max(most, std::min(search->candidates_wanted(), scores.size(1)));
    row += own.size(0);
  }
  const auto [best, best_tokens] = scores.topk(most);
  const Tensor values = best.cpu();
  const Tensor tokens = best_tokens.cpu();
  Choices choices;
  for (std::int64_t row = 0; const Search* search : searches) {
    std::vector<Candidate>& candidates = choices.emplace_back();
    for (std::size_t beam = 0; beam < search->beams().size(); ++beam, ++row) {
      for (std::int64_t rank = 0; rank < most; ++rank) {
        candidates.push_back(
            {search->beams()[beam].score + values.accessor<float, 2>()[row][rank], beam,
             static_cast<std::int32_t>(tokens.accessor<std::int64_t, 2>()[row][rank])});
        if (std::isnan(candidates.back().score)) fail_for_logits(plan);
      }
    }
  }
  return choices;
}

}  // namespace

Choices choose_tokens(const ops::KernelPlan& plan, const Tensor& logits, const Searches& searches) {
  Choices choices(searches.size());
  for (const bool with_beams : {false, true}) {
    Searches some;
    std::vector<std::size_t> numbers;
    Tokens rows;
    for (std::int32_t row = 0, number = 0; Search * search : searches) {
      const bool is_taken = (search->decoding().num_beams > 1) == with_beams;
      for (std::size_t beam = 0; beam < search->beams().size(); ++beam, ++row) {
        if (is_taken) rows.push_back(row);
      }
      if (is_taken) {
        some.push_back(search);
        numbers.push_back(number);
      }
      ++number;
    }
    if (some.empty()) continue;
    const Tensor own =
        some.size() == searches.size()
            ? logits
            : logits.index_select(0, ops::send_together({rows}, logits.device()).front());
    Choices found =
        (with_beams ? rank_for_beams : sample_each)(plan, own.to(at::kFloat).contiguous(), some);
    for (std::size_t at = 0; at < some.size(); ++at) choices[numbers[at]] = std::move(found[at]);
  }
  return choices;
}

}  // namespace hone::train
