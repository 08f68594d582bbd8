#include "common/base/files.h"
#include "common/spec/adapters.h"
#include "common/spec/foreign_keys.h"
#include "common/spec/keys.h"
#include "common/spec/parse.h"
#include "common/spec/resolve.h"
#include "common/spec/schedule.h"
#include "tests/unit/expect_error.h"

namespace hone::spec {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using Words = std::vector<std::string>;

Parsed parse_file(const std::string& content, Words flags = {}) {
  const TemporaryFolder folder;
  write_file(folder.path() / "job.yaml", content);
  flags.insert(flags.begin(), folder.path() / "job.yaml");
  return parse(flags);
}

v1::Job job_with(const Words& flags) {
  v1::Job job;
  *job.mutable_spec() = parse_file("model: m\ntrain_file: t\n", flags).spec;
  return job;
}

v1::JobSpec resolved(const Words& flags) {
  v1::Job job = job_with(flags);
  resolve(job);
  const std::string once = job.SerializeAsString();
  resolve(job);
  EXPECT_EQ(job.SerializeAsString(), once);
  return job.spec();
}

TEST(Parse, FlagsWinAndTheLastCounts) {
  const auto spec = parse_file("seed: 1\nlearning_rate: 2e-4\nmax_seq_length: 9\nrun_name: null\n",
                               {"--seed", "2", "--max-length=7", "--seed=3", "--priority", "-4"})
                        .spec;
  EXPECT_EQ(spec.seed(), 3);
  EXPECT_EQ(spec.learning_rate(), 2e-4);
  EXPECT_EQ(spec.max_length(), 7);
  EXPECT_EQ(spec.priority(), -4);
  EXPECT_FALSE(spec.has_run_name());
}

TEST(Parse, BooleansAreBareOrSpeltInAnyCase) {
  const auto spec =
      parse({"--bf16", "--tf32", "FALSE", "--use_peft=1", "--gradient_checkpointing", "True"}).spec;
  EXPECT_TRUE(spec.bf16() && spec.has_tf32() && !spec.tf32() && spec.use_peft());
  EXPECT_EQ(spec.gradient_checkpointing(), "true");
}

TEST(Parse, ListsTakeCommasOrSpaces) {
  for (const Words& flags :
       {Words{"--worker_labels", "a,b", "c"}, Words{"--worker_labels=a b, c"}}) {
    EXPECT_THAT(parse(flags).spec.worker_labels(), ElementsAre("a", "b", "c"));
  }
  EXPECT_THAT(parse_file("worker_labels: [a, b]").spec.worker_labels(), ElementsAre("a", "b"));
}

TEST(Parse, TextStaysText) {
  const auto spec = parse_file(
                        "run_name: 007\nlogging_strategy: no\n"
                        "chat_template_kwargs: {think: False, n: 2, quoted: '2', word: no}")
                        .spec;
  EXPECT_EQ(spec.run_name(), "007");
  EXPECT_EQ(spec.logging_strategy(), "no");
  EXPECT_EQ(spec.chat_template_kwargs(), R"({"think":false,"n":2,"quoted":"2","word":false})");
}

TEST(Parse, ReadsFilesAsWindowsSavesThem) {
  EXPECT_EQ(parse_file("\xEF\xBB\xBFseed: 5\r\nrun_name: x\r\n").spec.run_name(), "x");
  EXPECT_EQ(parse_file("\xEF\xBB\xBF{\r\n\t\"seed\": 5\r\n}\r\n").spec.seed(), 5);
}

TEST(Parse, ReadsJsonAsPythonWritesIt) {
  EXPECT_EQ(parse_file(R"({"run_name": "caf\u00e9 \ud83d\ude42", "seed": null})").spec.run_name(),
            "café 🙂");
}

TEST(Parse, ReportsEveryProblemAtOnce) {
  EXPECT_THAT(
      [] {
        parse_file("learning_rat: 1\nseed: 1.5\n",
                   {"--accelerator_config", "x.json", "--epochs", "1", "--model"});
      },
      AllOf(Refuses("line 1: unknown key 'learning_rat'; did you mean 'learning_rate'?"),
            Refuses("line 2: seed: expected a whole number"),
            Refuses("accelerator_config is not supported: "),
            Refuses("did you mean 'num_train_epochs'?"), Refuses("model: expected a value")));
  EXPECT_THAT([] { parse_file("seed: 1\nseed: 2\n"); }, Refuses("line 2: seed is set twice"));
  EXPECT_THAT([] { parse_file("seed: [1\n"); }, Refuses("job.yaml, line "));
}

TEST(Parse, KeysThatDoNothingGetANotice) {
  const Parsed parsed = parse({"--dataloader_num_workers", "4", "--packing", "false"});
  EXPECT_THAT(parsed.notices, ElementsAre(HasSubstr("dataloader_num_workers has no effect")));
}

TEST(Keys, NoNameHasTwoMeanings) {
  Words names = all_names();
  for (const ForeignKeys& keys : foreign_keys())
    names.insert(names.end(), keys.names.begin(), keys.names.end());
  std::ranges::sort(names);
  EXPECT_EQ(std::ranges::adjacent_find(names), names.end());
}

TEST(Resolve, TheFlagsWinOverDtype) {
  EXPECT_EQ(resolved({}).dtype(), "auto");
  EXPECT_EQ(resolved({"--torch_dtype", "bfloat16"}).dtype(), "bf16");
  EXPECT_EQ(resolved({"--dtype", "float32", "--fp16"}).dtype(), "fp16");
  EXPECT_EQ(resolved({"--bf16", "false"}).dtype(), "fp32");
  EXPECT_EQ(resolved({"--bf16", "false", "--fp16"}).dtype(), "fp16");
}

TEST(Resolve, AValidationFileTurnsEvaluationOn) {
  EXPECT_EQ(resolved({}).eval_strategy(), "no");
  const auto by_epoch = resolved({"--validation_file", "v"});
  EXPECT_TRUE(by_epoch.eval_strategy() == "epoch" && by_epoch.eval_on_start());
  EXPECT_EQ(resolved({"--validation_file", "v", "--eval_steps", "5"}).eval_strategy(), "steps");
  EXPECT_FALSE(resolved({"--validation_file", "v", "--do_eval", "false"}).has_validation_file());
}

TEST(Resolve, RefusesWhatCannotBeMeant) {
  const std::vector<std::pair<Words, std::string>> cases = {
      {{"--backend", "mlx"}, "'mlx' is not supported"},
      {{"--bf16", "--fp16"}, "cannot both be true"},
      {{"--per_device_train_batch_size", "0"}, "must be at least 1"},
      {{"--lora_alpha", "8"}, "set lora_r or use_peft"},
      {{"--eval_steps", "5"}, "validation_file is missing"},
      {{"--load_best_model_at_end"}, "need evaluations"},
      {{"--logging_steps", "2.5"}, "a whole number or a share"},
      {{"--lr_scheduler_kwargs", R"({"power": 2})"}, "unknown key 'power'"}};
  for (const auto& [flags, words] : cases) EXPECT_THAT([&] { resolved(flags); }, Refuses(words));
}

TEST(Resolve, SaysWhenASettingDoesNothing) {
  v1::Job job = job_with(
      {"--lr_scheduler_type", "constant", "--warmup_steps", "5", "--use_peft=0", "--lora_r=4"});
  EXPECT_THAT(resolve(job),
              ElementsAre(HasSubstr("LoRA keys have no effect"), HasSubstr("no warm-up")));
  EXPECT_FALSE(uses_lora(job.spec()));
}

TEST(Schedule, CosineWithWarmup) {
  const Schedule schedule(
      resolved({"--lr_scheduler_type", "cosine", "--learning_rate", "2e-4", "--warmup_steps", "5"}),
      16);
  EXPECT_EQ(schedule.rate(0), 0);
  EXPECT_EQ(schedule.rate(1), 4e-5);
  EXPECT_EQ(schedule.rate(5), 2e-4);
  EXPECT_EQ(schedule.rate(15), 4.050702638550275e-06);
}

}  // namespace
}  // namespace hone::spec
