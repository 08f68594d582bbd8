#include "worker/generate/search.h"

#include "data/examples/step_split.h"
#include "worker/engine/device_memory.h"
#include "worker/generate/token_choice.h"
#include "worker/ops/random.h"

namespace hone::train {
namespace {

using at::Tensor;
using data::Decoding;

// Sequences that grow side by side.
constexpr std::int64_t kWidthOnCpu = 256;
constexpr std::int64_t kWidthOnGpu = 1024;

// What their recurrent states may take together.
constexpr std::int64_t kStateBytes = std::int64_t{2} << 30;

std::int64_t most_sequences(const models::Model& model) {
  std::int64_t bytes = 1;
  arch::for_each_op<arch::DeltaNet>(
      model.architecture().decoder(), [&](const arch::DeltaNet& layer) {
        bytes += std::int64_t{sizeof(float)} * layer.value_heads * layer.key_dim * layer.value_dim;
      });
  return std::min(model.device().is_cpu() ? kWidthOnCpu : kWidthOnGpu, kStateBytes / bytes);
}

// Beams that branch share the cache's rows of their common past, so nothing in it is ever moved.
struct Beam {
  std::vector<std::int32_t> tokens;
  std::vector<std::int32_t> cache_rows;
  // The sum of its tokens' log probabilities, and once it has ended, with the length penalty.
  float score = 0;
  // Its number in the last pass, or that of the beam that it has branched from.
  std::optional<std::int32_t> last_number;
};

struct Candidate {
  float score;
  std::size_t beam;
  std::int32_t token;
};

// The search for one prompt's answer. It follows transformers' rules.
class Search {
 public:
  Search(std::size_t row, Ids prompt, const arch::Architecture& model, const Decoding& decoding)
      : row_(row),
        source_(model.seq2seq ? prompt : Ids()),
        start_(model.seq2seq ? Ids(&decoding.decoder_start_token, 1) : prompt),
        decoding_(decoding),
        prompt_length_(std::ssize(start_)) {
    running_ = {{data::without_images(start_, model.vision ? model.vision->image_token : 0)}};
    length_limit_ =
        std::max(std::min(prompt_length_ + decoding.max_new_tokens, decoding.max_length),
                 prompt_length_ + 1);
  }

  std::size_t row() const { return row_; }
  Ids source() const { return source_; }
  // What the cache does not have of a beam. Unlike its tokens, these still tell images apart.
  std::vector<std::int32_t> unread_ids(const Beam& beam) const {
    std::vector<std::int32_t> ids(beam.tokens.begin() + std::ssize(beam.cache_rows),
                                  beam.tokens.end());
    if (beam.cache_rows.empty()) std::ranges::copy(start_, ids.begin());
    return ids;
  }
  std::vector<Beam>& running() { return running_; }
  Growing growing(const Beam& beam) const { return {beam.tokens, prompt_length_, length_limit_}; }

  // With one beam, the only candidate is the token that was chosen.
  void advance(std::vector<Candidate> candidates, std::size_t most) {
    std::ranges::stable_sort(candidates, std::greater(), &Candidate::score);
    candidates.resize(std::min(candidates.size(), most));
    const std::size_t width = decoding_.num_beams;
    const std::int64_t length = std::ssize(running_.front().tokens) + 1;
    std::vector<Beam> next;
    for (std::size_t rank = 0;
         rank < candidates.size() && (rank == 0 || std::isfinite(candidates[rank].score)); ++rank) {
      const auto [score, from, token] = candidates[rank];
      const bool ends = length == length_limit_ || is_end(token);
      if (ends ? rank >= width : next.size() == width) continue;
      Beam& beam = (ends ? ended_ : next).emplace_back(running_[from]);
      beam.tokens.push_back(token);
      beam.score = ends ? penalised(score, length) : score;
    }
    std::ranges::stable_sort(ended_, std::greater(), &Beam::score);
    ended_.resize(std::min(ended_.size(), width));
    running_ = ended_.size() == width && !may_improve(next, length) ? std::vector<Beam>()
                                                                    : std::move(next);
  }

  Answer answer() const {
    const std::vector<std::int32_t>& tokens = ended_.front().tokens;
    const bool has_end = is_end(tokens.back());
    const bool is_full = std::ssize(tokens) == length_limit_;
    return {{tokens.begin() + prompt_length_, tokens.end()},
            has_end,
            is_full && (!has_end || !decoding_.forced_eos_tokens.empty())};
  }

 private:
  bool is_end(std::int32_t token) const {
    return std::ranges::count(decoding_.end_tokens, token) > 0;
  }

  float penalised(float score, std::int64_t length) const {
    return score / static_cast<float>(std::pow(length - prompt_length_, decoding_.length_penalty));
  }

  bool may_improve(const std::vector<Beam>& beams, std::int64_t length) const {
    using enum Decoding::EarlyStopping;
    if (beams.empty() || decoding_.early_stopping == kYes) return false;
    const bool at_best = decoding_.early_stopping == kNever && decoding_.length_penalty > 0;
    return penalised(beams.front().score, at_best ? length_limit_ : length) > ended_.back().score;
  }

  std::size_t row_;
  Ids source_;
  Ids start_;
  const Decoding& decoding_;
  std::int64_t prompt_length_;
  std::int64_t length_limit_;
  // Both best first.
  std::vector<Beam> running_;
  std::vector<Beam> ended_;
};

// Searches that share passes and a cache.
class Group {
 public:
  Group(const Engine& engine, const Decoding& decoding, std::vector<Search> searches)
      : engine_(engine), decoding_(decoding), searches_(std::move(searches)) {}

  const std::vector<Search>& run() {
    while (
        std::ranges::any_of(searches_, [](Search& search) { return !search.running().empty(); })) {
      std::vector<Growing> sequences;
      for (Search& search : searches_) {
        for (const Beam& beam : search.running()) sequences.push_back(search.growing(beam));
      }
      Tensor scores = next_logits();
      if (decoding_.num_beams > 1) scores = scores.log_softmax(1);
      steer_(scores, sequences, decoding_);
      advance(decoding_.renormalize_logits ? scores.log_softmax(1) : scores);
    }
    return searches_;
  }

 private:
  Tensor next_logits() {
    const bool is_first = cache_rows_ == 0;
    BatchBuilder builder;
    std::int32_t number = 0;
    for (std::int64_t source_row = 0; Search & search : searches_) {
      for (Beam& beam : search.running()) {
        if (engine_.model.architecture().switches_rope_at(std::ssize(beam.tokens)))
          beam.cache_rows.clear();
        const std::vector<std::int32_t> unread = search.unread_ids(beam);
        while (beam.cache_rows.size() < beam.tokens.size())
          beam.cache_rows.push_back(cache_rows_++);
        builder.add_continuation(unread, beam.cache_rows,
                                 std::exchange(beam.last_number, number++));
      }
      const std::int64_t length = std::ssize(search.source());
      if (length > 0 && is_first) builder.see_source(1, search.source());
      if (length > 0 && !is_first && !search.running().empty())
        builder.see_cached_source(std::ssize(search.running()), source_row, length);
      source_row += length;
    }
    const models::Model& model = engine_.model;
    cache_.rows = cache_rows_;
    engine_.sharding.begin_pass(parallel::Sharding::Pass::kWithoutGradients);
    const Tensor logits =
        model.logits(model.forward(builder.build(engine_, &cache_).batch, engine_.sharding).states);
    if (!logits.amax(1).isfinite().all().item<bool>()) {
      fail(Code::kFailedPrecondition, "the logits are not finite{}",
           logits.scalar_type() == at::kHalf ? " in fp16; use bf16 or fp32" : "");
    }
    return logits.to(at::kFloat);
  }

  // The best tokens of each row with their scores, on the host. Enough go on even if some end.
  std::tuple<Tensor, Tensor> best_of(const Tensor& scores) {
    if (decoding_.sampling.temperature() == 0) {
      const auto [values, tokens] = scores.topk(std::min(most_candidates(), scores.size(1)));
      return {values.cpu(), tokens.cpu()};
    }
    std::vector<double> draws;
    for (Search& search : searches_) {
      if (search.running().empty()) continue;
      const std::uint64_t key = ops::derive(ops::derive(0, decoding_.seed), search.row());
      draws.push_back(
          std::ldexp(ops::derive(key, search.running().front().tokens.size()) >> 11, -53));
    }
    return {at::zeros({scores.size(0), 1}),
            sample_tokens(engine_.model.plan(), scores, decoding_.sampling, draws).cpu()};
  }

  std::int64_t most_candidates() const {
    return decoding_.num_beams == 1
               ? 1
               : std::max<std::int64_t>(2, 1 + std::ssize(decoding_.end_tokens)) *
                     decoding_.num_beams;
  }

  void advance(const Tensor& scores) {
    const auto [best_values, best_tokens] = best_of(scores);
    const auto values = best_values.accessor<float, 2>();
    const auto tokens = best_tokens.accessor<std::int64_t, 2>();
    for (std::int64_t row = 0; Search & search : searches_) {
      std::vector<Candidate> candidates;
      for (std::size_t beam = 0; beam < search.running().size(); ++beam, ++row) {
        for (std::int64_t rank = 0; rank < values.size(1); ++rank)
          candidates.push_back({search.running()[beam].score + values[row][rank], beam,
                                static_cast<std::int32_t>(tokens[row][rank])});
      }
      if (!candidates.empty()) search.advance(std::move(candidates), most_candidates());
    }
  }

  Engine engine_;
  const Decoding& decoding_;
  std::vector<Search> searches_;
  models::KeyValueCache cache_;
  std::int32_t cache_rows_ = 0;
};

// Fills in the answers that the other ranks have found.
void exchange(const parallel::Group& group, const std::vector<std::size_t>& own_rows,
              std::vector<Answer>& answers) {
  Json own = Json::array();
  for (const std::size_t row : own_rows)
    own.push_back({row, answers[row].tokens, answers[row].has_end_token, answers[row].is_cut});
  for (const std::string& text : group.exchange(own.dump())) {
    for (const Json& found : Json::parse(text)) answers[found[0]] = {found[1], found[2], found[3]};
  }
}

}  // namespace

std::vector<Answer> search(const Engine& engine, const std::vector<Ids>& prompts,
                           const Decoding& decoding, std::int64_t tokens_per_pass,
                           int memory_retries) {
  const at::NoGradGuard no_gradients;
  const models::Model& model = engine.model;
  std::vector<data::Example> asked;
  asked.reserve(prompts.size());
  for (const Ids prompt : prompts) asked.push_back({.ids = prompt, .index = asked.size()});
  const std::vector<data::RankShare> shares = data::split_by_rank(asked, engine.ranks().size());
  std::vector<std::size_t> order;
  for (const data::Example& own : shares[engine.ranks().rank()]) order.push_back(own.index);
  // Prompts of like lengths tend to end together, and the longest show at once what fits.
  std::ranges::stable_sort(order, std::greater(),
                           [&](std::size_t row) { return prompts[row].size(); });

  std::vector<Answer> answers(prompts.size());
  std::size_t most = std::max<std::int64_t>(
      std::ldexp(most_sequences(model) / decoding.num_beams, -memory_retries), 1);
  for (std::span rows(order); !rows.empty();) {
    std::vector<Search> searches;
    for (std::int64_t tokens = 0; const std::size_t row : rows.first(std::min(most, rows.size()))) {
      tokens += std::ssize(prompts[row]);
      if (!searches.empty() && tokens > tokens_per_pass) break;
      searches.emplace_back(row, prompts[row], model.architecture(), decoding);
    }
    const std::size_t count = searches.size();
    try {
      Group group(engine, decoding, std::move(searches));
      for (const Search& done : group.run()) answers[done.row()] = done.answer();
      rows = rows.subspan(count);
    } catch (const c10::OutOfMemoryError&) {
      if (count == 1) throw;
      if (engine.ranks().size() > 1 && model.parameters().shard_config().stage == 3)
        throw NeedsSmallerLayout(
            "a search ran out of memory, and goes on with fewer prompts at once");
      most = count / 2;
      release_free_memory(model.device());
    }
  }
  engine.sharding.serve_the_others();
  exchange(engine.ranks().host, order, answers);
  return answers;
}

}  // namespace hone::train
