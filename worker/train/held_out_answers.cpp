#include "worker/train/held_out_answers.h"

#include <algorithm>

#include "common/base/text.h"
#include "common/spec/data_parts.h"
#include "data/chat/tool_calls.h"
#include "data/prepare/report.h"
#include "worker/generate/answers.h"
#include "worker/ops/paged_attention.h"

namespace hone::train {
namespace {

using Side = data::AnyTokenizer::Side;

constexpr std::int64_t kComparedTokens = 128;
// A job of plain text has no prompts, and is not read to its end for them.
constexpr std::size_t kExamplesSearched = 1000;

// The last turn of each example that asks something, and of a pair that of its chosen side.
std::vector<data::Turn> first_prompts(Examples examples, std::size_t count) {
  std::vector<data::Turn> turns;
  for (const data::Example& example : data::unpack(examples)) {
    const auto [prompt, answer] = data::sequences_of({&example, 1}).front().question_and_answer();
    if (const data::Turn turn{prompt, answer}; turn.is_asked() && turns.size() < count)
      turns.push_back(turn);
  }
  return turns;
}

}  // namespace

const data::AnyTokenizer& HeldOutAnswers::tokenizer() const {
  if (!tokenizer_)
    tokenizer_.emplace(data::text_files_path(task_.prepared_dir()),
                       engine_.model.architecture().tokenizer);
  return *tokenizer_;
}

std::string HeldOutAnswers::excerpt(Ids ids, Side side) const {
  std::vector<std::int32_t> kept;
  std::ranges::remove_copy_if(ids, std::back_inserter(kept), data::is_image_id);
  const auto spell = [&](Ids some) {
    return std::string(stripped(tokenizer().text_of(some, side)));
  };
  if (std::ssize(kept) <= 2 * kComparedTokens) return spell(kept);
  return spell(Ids(kept).first(kComparedTokens)) + " … " + spell(Ids(kept).last(kComparedTokens));
}

std::vector<std::optional<Answer>> HeldOutAnswers::answer(const std::vector<data::Turn>& turns,
                                                          std::int64_t most_tokens) const {
  const arch::Architecture& model = engine_.model.architecture();
  const fs::path text = data::text_files_path(task_.prepared_dir());
  data::Decoding usual = model.seq2seq ? data::read_decoding(text, model, task_.job())
                                       : data::greedy_decoding(text, model);
  usual.num_beams = 1;
  // The job may train on longer rows than the model was made for.
  if (!model.limits_positions()) usual.max_length = INT32_MAX;
  const arch::GenerationLimits limits = layouts_.generation_limits();
  std::vector<data::Decoding> decodings(turns.size(), usual);
  std::vector<Request> requests;
  std::vector<std::size_t> places;
  for (std::size_t at = 0; at < turns.size(); ++at) {
    const auto& [prompt, expected] = turns[at];
    const std::int64_t tokens =
        expected.empty() ? most_tokens : std::min(most_tokens, 2 * std::ssize(expected) + 32);
    const bool has_room =
        std::ssize(prompt) + tokens + 2 * ops::kPageTokens <= limits.cached_tokens;
    if (!has_room || (!model.seq2seq && std::ssize(prompt) >= usual.max_length)) continue;
    decodings[at].max_new_tokens = tokens;
    requests.push_back({prompt, &decodings[at]});
    places.push_back(at);
  }
  std::vector<std::optional<Answer>> answers(turns.size());
  for (std::size_t at = 0; Answer & found : answer_all(engine_, requests, limits))
    answers[places[at++]] = std::move(found);
  return answers;
}

Metrics HeldOutAnswers::score_calls(Examples unpacked) const {
  const auto calls_in = [&](Ids ids) {
    return data::parse_tool_calls(
        tokenizer().text_of(ids, Side::kTarget, /*keep_special_tokens=*/true));
  };
  std::vector<data::Turn> turns;
  for (const data::Example& example : unpacked) {
    std::ranges::copy_if(example.turns(), std::back_inserter(turns), [&](const data::Turn& turn) {
      return turn.is_asked() && !calls_in(turn.answer).empty();
    });
  }
  double answered = 0;
  double same = 0;
  double same_names = 0;
  for (std::size_t at = 0; const std::optional<Answer>& given : answer(turns, INT32_MAX)) {
    const std::vector<data::ToolCall> expected = calls_in(turns[at++].answer);
    if (!given) continue;
    const std::vector<data::ToolCall> made = calls_in(given->tokens);
    ++answered;
    same += std::ranges::is_permutation(made, expected) ? 1 : 0;
    same_names += std::ranges::is_permutation(made, expected, {}, &data::ToolCall::name,
                                              &data::ToolCall::name)
                      ? 1
                      : 0;
  }
  if (const double left = static_cast<double>(turns.size()) - answered; left > 0)
    reporter_.warn(
        "{} of the {} turns that call a tool are too long to be answered on this device, and do "
        "not count",
        left, turns.size());
  if (answered == 0) return {};
  return {{"tool_call_accuracy", same / answered}, {"tool_name_accuracy", same_names / answered}};
}

v1::Event::Comparison HeldOutAnswers::answer_first_prompts() const try {
  const v1::JobSpec& spec = task_.job().spec();
  if (spec.num_held_out_answers() == 0 || !spec::validates(spec) ||
      engine_.model.architecture().gives_scores ||
      !data::AnyTokenizer::can_spell(data::text_files_path(task_.prepared_dir())))
    return {};
  const data::TokenFile file(
      data::tokens_path(task_.prepared_dir(), spec::validation_parts(spec).front().key),
      kExamplesSearched);
  const std::vector<data::Turn> turns = first_prompts(file.examples(), spec.num_held_out_answers());
  if (turns.empty()) return {};
  v1::Event::Comparison comparison;
  for (std::size_t at = 0; const std::optional<Answer>& given : answer(turns, kComparedTokens)) {
    const data::Turn& turn = turns[at++];
    if (!given) continue;
    v1::Event::Comparison::Row& row = *comparison.add_rows();
    row.set_prompt(excerpt(turn.prompt, Side::kSource));
    row.set_expected(excerpt(turn.answer, Side::kTarget));
    row.set_after(excerpt(given->without_end_token(), Side::kTarget) + (given->is_cut ? " …" : ""));
  }
  return comparison;
} catch (const Error& error) {
  // Every rank finds the same fault in the model's generation config. It is no reason to fail a
  // job.
  if (error.code() != Code::kInvalidArgument) throw;
  reporter_.warn("no held-out prompt is answered: {}", error.what());
  return {};
}

}  // namespace hone::train
