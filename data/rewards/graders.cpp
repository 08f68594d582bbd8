#include "data/rewards/graders.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <muParser.h>

#include <ranges>

#include "common/base/pattern.h"
#include "common/base/text.h"
#include "common/spec/rollouts.h"
#include "data/generation/scores.h"
#include "data/rewards/json_schema.h"

namespace hone::data {
namespace {

using Grade = std::function<double(const Graded&)>;

Grader make_grader(const Json& settings);

template <class Value>
const Value& choose(Fields& settings, const std::string& key,
                    const std::map<std::string, Value>& choices) {
  const auto name = settings.require<std::string>(key);
  if (!choices.contains(name))
    refuse("{}: {}: '{}' is not supported; the choices are {}", settings.source(), key, name,
           fmt::join(choices | std::views::keys, ", "));
  return choices.at(name);
}

TextTemplate input_of(Fields& settings) {
  return {settings.get<std::string>("input", "{{sample.output_text}}"), settings.source()};
}

// A job file may have a number there.
TextTemplate reference_of(Fields& settings) {
  const Json given = settings.require<Json>("reference");
  if (given.is_structured())
    refuse("{}: reference must be a text; in YAML, put '{{{{...}}}}' in quotes", settings.source());
  return {given.is_string() ? given.get<std::string>() : given.dump(), settings.source()};
}

using Comparison = std::function<double(const ScoredAnswer&)>;

Grade comparing(Fields& settings, const Comparison& compare) {
  return [compare, input = input_of(settings),
          reference = reference_of(settings)](const Graded& graded) {
    return compare({input.fill(graded), reference.fill(graded)});
  };
}

Grade string_check(Fields& settings) {
  static const std::map<std::string, Comparison> kOperations = {
      {"eq", [](const ScoredAnswer& row) { return row.answer == row.reference; }},
      {"ne", [](const ScoredAnswer& row) { return row.answer != row.reference; }},
      {"like",
       [](const ScoredAnswer& row) { return row.answer.find(row.reference) != std::string::npos; }},
      {"ilike", [](const ScoredAnswer& row) {
         const std::string literal = absl::StrReplaceAll(row.reference, {{R"(\E)", R"(\E\\E\Q)"}});
         return Pattern(R"((?i)\Q)" + literal, "reference", Pattern::Reach::kAnywhere)
             .matches(row.answer);
       }}};
  return comparing(settings, choose(settings, "operation", kOperations));
}

Grade text_similarity(Fields& settings) {
  std::map<std::string, Comparison> metrics = {
      {"fuzzy_match", fuzzy_match}, {"bleu", sentence_bleu}, {"gleu", sentence_gleu}};
  for (int order = 0; order <= 5; ++order)
    metrics[order == 0 ? "rouge_l" : fmt::format("rouge_{}", order)] =
        [order](const ScoredAnswer& row) { return rouge(row, order); };
  return comparing(settings, choose(settings, "evaluation_metric", metrics));
}

Grade regex(Fields& settings) {
  const Pattern pattern(settings.require<std::string>("pattern"), settings.source(),
                        Pattern::Reach::kAnywhere);
  if (!settings.mentions("reference"))
    return [pattern, input = input_of(settings)](const Graded& graded) {
      return pattern.matches(input.fill(graded));
    };
  return comparing(settings, [pattern](const ScoredAnswer& row) {
    const std::optional<std::string_view> found = pattern.find(row.answer);
    return found && stripped(*found) == stripped(row.reference);
  });
}

// A comma separates thousands, and a hyphen after a word is no sign.
std::optional<double> last_number(const std::string& text) {
  static const Pattern kNumber(
      R"(((?:(?<!\w)-)?(?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)(?:[eE][-+]?[0-9]+)?))",
      "a number", Pattern::Reach::kAnywhere);
  std::optional<double> last;
  for (std::string_view rest = text; const auto found = kNumber.find(rest);) {
    // What the next search begins with may be a hyphen between two numbers.
    const bool follows_number = last && found->data() == rest.data() && found->front() == '-';
    if (double number = 0;
        absl::SimpleAtod(absl::StrReplaceAll(std::string(*found), {{",", ""}}), &number))
      last = follows_number ? -number : number;
    rest.remove_prefix(found->end() - rest.begin());
  }
  return last;
}

Grade number(Fields& settings) {
  const double tolerance = settings.get("tolerance", 1e-6);
  if (tolerance < 0) refuse("{}: tolerance must be at least 0", settings.source());
  return comparing(settings, [tolerance, source = settings.source()](const ScoredAnswer& row) {
    static const Pattern kDecimalComma(R"(^\s*-?(?:0,\d+|\d+,(?:\d\d?|\d{4,}))\s*$)", "a number",
                                       Pattern::Reach::kAnywhere);
    if (kDecimalComma.matches(row.reference))
      refuse(
          "{} takes a comma for thousands, and its reference is '{:.60}'; write it with a decimal "
          "point",
          source, row.reference);
    const std::optional<double> wanted = last_number(row.reference);
    if (!wanted) refuse("{} needs a number, and its reference is '{:.60}'", source, row.reference);
    const std::optional<double> given = last_number(row.answer);
    return given && std::abs(*given - *wanted) <= tolerance;
  });
}

Grade json_schema(Fields& settings) {
  return [accepts = compile_schema(settings.require<Json>("schema"), settings.source()),
          input = input_of(settings)](const Graded& graded) {
    const std::optional<Json> value = answer_as_json(input.fill(graded));
    return value && accepts(*value);
  };
}

double calculate(const std::string& formula, const std::map<std::string, double>& values,
                 const std::string& source) try {
  mu::Parser parser;
  parser.DefineFun("floor", +[](double x) { return std::floor(x); });
  parser.DefineFun("ceil", +[](double x) { return std::ceil(x); });
  parser.DefineFun("log", +[](double x) { return std::log(x); });
  for (const auto& [name, value] : values) parser.DefineConst(name, value);
  parser.SetExpr(formula);
  return parser.Eval();
} catch (const mu::ParserError& error) {
  refuse("{}: calculate_output: {}", source, error.GetMsg());
}

Grade multi(Fields& settings) {
  const Json given = settings.require<Json>("graders");
  if (!given.is_object() || !std::ranges::all_of(given, &Json::is_object))
    refuse("{}: graders must map each name of its formula to a grader", settings.source());
  std::map<std::string, Grade> parts;
  std::map<std::string, double> ones;
  for (const auto& [name, part] : given.items()) {
    parts[name] = make_grader(part).grade;
    ones[name] = 1;
  }
  const auto formula = settings.require<std::string>("calculate_output");
  calculate(formula, ones, settings.source());
  return [parts, formula, source = settings.source()](const Graded& graded) {
    std::map<std::string, double> values;
    for (const auto& [name, grade] : parts) values[name] = grade(graded);
    return calculate(formula, values, source);
  };
}

Grader make_grader(const Json& settings) {
  static const std::map<std::string, Grade (*)(Fields&)> kTypes = {
      {"string_check", string_check},
      {"text_similarity", text_similarity},
      {"multi", multi},
      {"regex", regex},
      {"number", number},
      {"json_schema", json_schema}};
  Fields heading(settings, "graders");
  const auto type = heading.require<std::string>("type");
  if (type == "python")
    refuse("graders: a worker runs no code of a job's; give it as reward_command or reward_funcs");
  if (type.ends_with("_model"))
    refuse(
        "graders: a worker asks no other service; give a reward_model_name_or_path, or a "
        "reward_command that does");
  const std::string name = heading.get("name", type);
  if (name.empty() || name.size() > 100 || without_controls(name) != name)
    refuse("graders: a name must be one line of up to 100 bytes");
  Fields own(settings, fmt::format("the grader '{}'", name));
  own.find<std::string>("name");
  Grader grader{name, choose(own, "type", kTypes)(own)};
  own.refuse_unread();
  return grader;
}

}  // namespace

std::vector<Grader> make_graders(const v1::JobSpec& spec) {
  std::vector<Grader> graders;
  for (const Json& settings : spec::graders_of(spec)) graders.push_back(make_grader(settings));
  return graders;
}

}  // namespace hone::data
