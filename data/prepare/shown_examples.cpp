#include "data/prepare/shown_examples.h"

#include <fstream>

#include "arch/architecture.h"
#include "common/base/text.h"
#include "common/spec/resolve.h"
#include "data/examples/token_file.h"
#include "data/prepare/job_model.h"
#include "data/prepare/report.h"
#include "data/tokenizers/any_tokenizer.h"

namespace hone::data {
namespace {

using Side = AnyTokenizer::Side;

fs::path training_tokens(const Task& task) {
  return tokens_path(task.output_dir(), spec::kTrainKey);
}

// For a model without one. No tokenizer spells it.
constexpr std::int32_t kNoImageToken = INT32_MAX;

std::int32_t image_token_of(const arch::Architecture& model) {
  return model.vision ? model.vision->image_token.value_or(kNoImageToken) : 0;
}

// With one token for each image, whose many would hide the text.
TokenizedRow abridged(const Example& sequence, std::int32_t image_token) {
  TokenizedRow example;
  for (std::size_t at = 0; at < sequence.ids.size(); ++at) {
    const std::int32_t id = sequence.ids[at];
    if (is_image_id(id) && at > 0 && sequence.ids[at - 1] == id) continue;
    example.ids.push_back(is_image_id(id) ? image_token : id);
    example.labels.push_back(sequence.labels[at]);
  }
  return example;
}

// A token's text depends on its neighbours, so each piece is cut from the text of the whole.
Json pieces_of(const Example& sequence, const AnyTokenizer& tokenizer) {
  if (const std::size_t source = sequence.source_size(); source > 0) {
    return {{{"text", tokenizer.text_of(sequence.ids.first(source), Side::kSource, true) + "\n"},
             {"learnt", false}},
            {{"text", tokenizer.text_of(sequence.ids.subspan(source + 1), Side::kTarget, true)},
             {"learnt", true}}};
  }
  const auto spell = [&](std::span<const std::int32_t> ids) {
    return tokenizer.text_of(ids, Side::kTarget, true);
  };
  const auto is_learnt = [&](std::size_t at) { return at > 0 && sequence.labels[at] >= 0; };
  const std::string whole = spell(sequence.ids);
  Json pieces = Json::array();
  std::size_t start = 0;
  for (std::size_t count = 1; count <= sequence.ids.size(); ++count) {
    if (count < sequence.ids.size() && is_learnt(count) == is_learnt(count - 1)) continue;
    const std::string so_far = spell(sequence.ids.first(count));
    std::size_t end = std::ranges::mismatch(whole, so_far).in1 - whole.begin();
    // A character of several tokens goes with its last.
    while (end > 0 && (whole[end] & 0xc0) == 0x80) --end;
    if (end <= start) continue;
    pieces.push_back(
        {{"text", whole.substr(start, end - start)}, {"learnt", is_learnt(count - 1)}});
    start = end;
  }
  return pieces;
}

// What an example is to be given, under the name that a row has for it. Null if nothing.
std::pair<const char*, Json> target_of(const Example& example, const Task& task,
                                       const DataReport& report) {
  const spec::Method method = spec::method_of(task.job().spec());
  if (method == spec::Method::kKto) return {"label", example.values.front() > 0};
  if (method != spec::Method::kClassify)
    return {"margin", example.values.empty() ? Json() : Json(example.values.front())};
  using enum arch::ScoreHead::Problem;
  const auto is = [&](arch::ScoreHead::Problem problem) {
    return report.problem_type() == arch::kProblemTypes.at(static_cast<int>(problem));
  };
  if (is(kRegression)) return {"label", example.values.front()};
  Json names = Json::array();
  for (const float number : example.values)
    names.push_back(report.classes(static_cast<int>(number)));
  return {"label", is(kMultiLabel) ? names : names.front()};
}

// As a row of token ids for the job's method, which does not read rows as `sft` does.
Json as_row(const Example& example, const Task& task, const DataReport& report,
            std::int32_t image_token) {
  const std::vector<Example> sides = sequences_of({&example, 1});
  const auto ids = [&](std::span<const std::int32_t> some) {
    return without_images(some, image_token);
  };
  const spec::Method method = spec::method_of(task.job().spec());
  const auto answer = std::ranges::find_if(example.labels, [](int label) { return label >= 0; });
  const std::size_t prompt = answer == example.labels.end() ? 0 : answer - example.labels.begin();
  Json row = Json::object();
  if (prompt > 0) row["prompt_ids"] = ids(example.ids.first(prompt));
  row[sides.size() > 1               ? "chosen_ids"
      : method == spec::Method::kKto ? "completion_ids"
                                     : "input_ids"] = ids(sides.front().ids.subspan(prompt));
  if (sides.size() > 1) row["rejected_ids"] = ids(sides.back().ids.subspan(prompt));
  if (const auto second = std::ranges::find(example.labels, kSecondText);
      second != example.labels.end()) {
    std::vector types(second - example.labels.begin(), 0);
    types.resize(example.ids.size(), 1);
    row["token_type_ids"] = types;
  }
  if (const auto [name, target] = target_of(example, task, report); !target.is_null())
    row[name] = target;
  return row;
}

}  // namespace

void dump_examples(const Task& task, const std::string& path) {
  const DataReport report = read_report(task.output_dir());
  const TokenFile file(training_tokens(task));
  const std::int32_t image_token = image_token_of(read_job_model(task));
  std::ofstream out(path);
  for (const Example& example : file.examples()) {
    const v1::JobSpec& spec = task.job().spec();
    const bool has_usual_rows =
        spec::method_of(spec) == spec::Method::kSft ||
        (spec::method_of(spec) == spec::Method::kDistill && !spec::reads_prompts(spec));
    if (!has_usual_rows) {
      out << as_row(example, task, report, image_token).dump() << '\n';
      continue;
    }
    // As transformers takes a pair: the source, and the labels without the decoder's start.
    const std::size_t source = example.source_size();
    const auto ids =
        without_images(source > 0 ? example.ids.first(source) : example.ids, image_token);
    std::vector<std::int32_t> labels(example.labels.begin() + (source > 0 ? source + 1 : 0),
                                     example.labels.end());
    std::ranges::replace(labels, kNewSequence, kNoLabel);
    std::vector<std::int64_t> lengths;
    for (const Example& sequence : unpack({&example, 1})) lengths.push_back(sequence.size());
    out << fmt::format(R"({{"input_ids": [{}], "labels": [{}]{}}})", fmt::join(ids, ", "),
                       fmt::join(labels, ", "),
                       lengths.size() > 1
                           ? fmt::format(R"(, "seq_lengths": [{}])", fmt::join(lengths, ", "))
                           : "")
        << '\n';
  }
  if (!out.flush()) fail_with_errno("cannot write " + path);
}

Json shown_examples(const Task& task, std::size_t count) {
  const DataReport report = read_report(task.output_dir());
  const TokenFile file(training_tokens(task), count);
  const arch::Architecture model = read_job_model(task);
  const AnyTokenizer tokenizer(text_files_path(task.output_dir()), model.tokenizer);
  Json shown = Json::array();
  for (const Example& example : file.examples()) {
    Json sequences = Json::array();
    for (const Example& sequence : sequences_of(unpack({&example, 1}))) {
      const TokenizedRow tokens = abridged(sequence, image_token_of(model));
      sequences.push_back(pieces_of({sequence.place, tokens.ids, tokens.labels}, tokenizer));
    }
    shown.push_back(
        {{"place", describe_places(find_part(report, spec::kTrainKey), {example.place})},
         {"tokens", example.size()},
         {"learnt_tokens", count_learnt(example.labels)},
         {"sequences", sequences}});
    if (spec::takes_pairs(task.job().spec())) shown.back()["is_pair"] = true;
    if (const auto [name, target] = target_of(example, task, report); !target.is_null())
      shown.back()[name] = target;
  }
  return shown;
}

}  // namespace hone::data
