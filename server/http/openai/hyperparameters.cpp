#include "server/http/openai/hyperparameters.h"

#include <bit>

#include "common/spec/adapters.h"
#include "common/spec/keys.h"
#include "common/spec/parse.h"

namespace hone::server::http {
namespace {

constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kMethods = {
    {{"supervised", "sft"}, {"dpo", "dpo"}, {"reinforcement", "grpo"}}};
constexpr std::int64_t kUsualGenerations = 8;

// What a `learning_rate_multiplier` of 1 stands for.
double usual_rate(const v1::JobSpec& given) {
  const bool learns_from_rewards =
      given.method() == "dpo" || given.method() == "kto" || given.method() == "grpo";
  return (learns_from_rewards ? 2e-6 : 2e-5) * (spec::uses_lora(given) ? 10 : 1);
}

// About a hundred steps at least, unless that would show the model a row more than ten times.
std::int64_t usual_epochs(std::int64_t rows) {
  if (rows == 0) return 3;
  return rows > 25'000 ? 1 : rows > 10'000 ? 2 : std::clamp<std::int64_t>(100 / rows, 3, 10);
}

std::int64_t usual_batch(std::int64_t rows) {
  if (rows == 0) return 8;
  const auto for_100_steps = static_cast<std::uint64_t>(rows * usual_epochs(rows) / 100);
  return std::clamp<std::int64_t>(static_cast<std::int64_t>(std::bit_floor(for_100_steps)), 1, 32);
}

class KeySetter {
 public:
  KeySetter(Parameters asked, v1::JobSpec& given) : asked_(std::move(asked)), given_(given) {
    asked_.drop_auto();
  }

  Parameters& asked() { return asked_; }
  bool has(const std::string& key) const { return spec::is_set(given_, *spec::find_field(key)); }

  void fall_back(const std::string& key, const Json& value) {
    if (has(key)) return;
    spec::Parsed parsed{given_};
    spec::set_key(parsed, key, value);
    given_ = parsed.spec;
  }

  // `value` is what the hyperparameter comes to.
  void set(const std::string& name, const std::string& key, const Json& value) {
    if (!asked_.take(name).is_null() && has(key))
      asked_.refuse(name, fmt::format("and hone.{} say the same thing; give one of them", key));
    if (!value.is_null()) fall_back(key, value);
  }

  void copy(const std::string& name, const std::string& key) {
    asked_.number(name, 0, 1e9);
    set(name, key, asked_.take(name));
  }

 private:
  Parameters asked_;
  v1::JobSpec& given_;
};

void apply_reinforcement(KeySetter& keys) {
  Parameters& asked = keys.asked();
  asked.refuse_unless("reasoning_effort", {"default"},
                      "the model's template may take it in hone.chat_template_kwargs");
  const double compute = asked.number("compute_multiplier", 0.25, 16).value_or(1);
  keys.set("compute_multiplier", "num_generations", std::llround(compute * kUsualGenerations));
  keys.copy("eval_interval", "eval_steps");
  keys.copy("eval_samples", "num_generations_eval");
}

// Sets the method, and any grader. Returns its hyperparameters.
Parameters read_method(Parameters& body, v1::JobSpec& given) {
  Parameters older = body.object("hyperparameters");
  Parameters method = body.object("method");
  if (method.whole().empty()) return older;
  const std::string type = method.required_text("type");
  const auto* known = std::ranges::find(kMethods, type, &decltype(kMethods)::value_type::first);
  if (known == kMethods.end()) method.refuse("type", "must be supervised, dpo or reinforcement");
  if (given.has_method() && given.method() != known->second)
    method.refuse("type", "contradicts hone.method");
  given.set_method(std::string(known->second));

  Parameters own = method.object(type);
  if (const Json grader = type == "reinforcement" ? own.take("grader") : Json();
      !grader.is_null()) {
    if (given.has_graders())
      own.refuse("grader", "and hone.graders say the same thing; give one of them");
    given.set_graders(grader.dump());
  }
  Parameters asked = own.object("hyperparameters");
  own.refuse_unread();
  method.refuse_unread();
  if (asked.whole().empty()) return older;
  if (!older.whole().empty()) body.refuse("hyperparameters", "is also given under method");
  return asked;
}

}  // namespace

void apply_hyperparameters(Parameters& body, const TuningFacts& facts, v1::JobSpec& given) {
  KeySetter keys(read_method(body, given), given);
  Parameters& asked = keys.asked();
  if (!facts.continues_adapter && !spec::uses_lora(given) && !given.has_use_peft())
    keys.fall_back("lora_r", 16);
  if (given.method() == "dpo") keys.copy("beta", "beta");
  if (given.method() == "grpo") apply_reinforcement(keys);

  v1::JobSpec as_trained = given;
  if (facts.continues_adapter) as_trained.set_use_peft(true);
  keys.set(
      "learning_rate_multiplier", "learning_rate",
      asked.number("learning_rate_multiplier", 1e-6, 1e3).value_or(1) * usual_rate(as_trained));
  keys.set("n_epochs", "num_train_epochs",
           asked.integer("n_epochs", 1, 1000).value_or(usual_epochs(facts.rows)));
  // OpenAI counts prompts, and Hone answers.
  const std::int64_t answers = given.method() == "grpo" ? given.num_generations() : 1;
  keys.set("batch_size", "per_device_train_batch_size",
           asked.integer("batch_size", 1, 1 << 20).value_or(usual_batch(facts.rows)) * answers);
  asked.refuse_unread();

  if (!keys.has("warmup_ratio") && given.lr_scheduler_type() != "constant" &&
      given.lr_scheduler_type() != "reduce_lr_on_plateau")
    keys.fall_back("warmup_steps", 0.03);
  if (!keys.has("logging_strategy")) keys.fall_back("logging_steps", 1);
  if (!keys.has("save_steps")) keys.fall_back("save_strategy", "epoch");
  keys.fall_back("save_total_limit", 3);
}

Json hyperparameters_of(const v1::JobSpec& resolved) {
  const std::int64_t batch = resolved.per_device_train_batch_size() *
                             resolved.gradient_accumulation_steps() * resolved.num_processes();
  // The division leaves digits that nobody typed.
  const double multiplier =
      std::stod(fmt::format("{:.12g}", resolved.learning_rate() / usual_rate(resolved)));
  return {{"batch_size", batch / (resolved.method() == "grpo" ? resolved.num_generations() : 1)},
          {"learning_rate_multiplier", multiplier},
          {"n_epochs", std::llround(std::ceil(resolved.num_train_epochs()))}};
}

Json method_object(const v1::JobSpec& resolved) {
  const auto* known =
      std::ranges::find(kMethods, resolved.method(), &decltype(kMethods)::value_type::second);
  if (known == kMethods.end()) return nullptr;
  Json own = {{"hyperparameters", hyperparameters_of(resolved)}};
  Json& values = own["hyperparameters"];
  if (resolved.method() == "dpo") values["beta"] = resolved.beta();
  if (resolved.method() == "grpo") {
    values["compute_multiplier"] =
        static_cast<double>(resolved.num_generations()) / kUsualGenerations;
    if (resolved.eval_steps() >= 1) values["eval_interval"] = std::llround(resolved.eval_steps());
    if (resolved.has_num_generations_eval())
      values["eval_samples"] = resolved.num_generations_eval();
    // OpenAI's types hold only one grader, with all its members; `hone.keys` has any other.
    const Json grader = Json::parse(resolved.graders(), nullptr, /*allow_exceptions=*/false);
    const bool is_theirs = grader.is_object() && grader.contains("name") &&
                           grader.contains("input") &&
                           (grader.contains("operation") || grader.contains("evaluation_metric"));
    if (!is_theirs) return {{"type", known->first}};
    own["grader"] = grader;
  }
  return {{"type", known->first}, {std::string(known->first), own}};
}

}  // namespace hone::server::http
