// `hone init`: a job file with the user's keys, and first choices for the others.
#include <spdlog/spdlog.h>

#include "client/cli/commands.h"
#include "client/cli/dry_run.h"
#include "client/local_inputs.h"
#include "client/recipes/recipe.h"
#include "common/base/text.h"
#include "common/spec/adapters.h"
#include "common/spec/reference.h"
#include "common/spec/resolve.h"

namespace hone::cli {
namespace {

using v1::JobSpec;

// Fewer would leave too little to evaluate on, or to train on.
constexpr std::int64_t kRowsToHoldOut = 100;

// Keys that a first job often needs next, with values that show their form.
JobSpec hints() {
  JobSpec spec;
  spec.set_validation_file("validation.jsonl");
  spec.set_encoding("cp1252");
  spec.set_rename_columns(R"({"query": "prompt", "reply": "completion"})");
  spec.set_skip_invalid_rows(true);
  spec.set_max_length(2048);
  spec.set_packing(true);
  spec.set_chat_template("chatml");
  spec.set_gradient_accumulation_steps(4);
  spec.set_dtype("bf16");
  return spec;
}

// `resolved` shows what the user's keys already decide, under any spelling.
JobSpec first_choices(const JobSpec& given, const JobSpec& resolved,
                      const data::DataReport::Part& rows) {
  JobSpec spec;
  const bool is_open = !given.has_use_peft() && !spec::uses_lora(resolved);
  if (is_open) spec.set_lora_r(16);
  spec.set_learning_rate(is_open || spec::uses_lora(resolved) ? 2e-4 : 2e-5);
  spec.set_per_device_train_batch_size(spec.per_device_train_batch_size());
  if (!given.has_max_steps()) spec.set_num_train_epochs(spec.num_train_epochs());
  if (rows.rows() >= kRowsToHoldOut && !given.has_do_eval() && !spec::validates(resolved)) {
    spec.set_validation_split_percentage(5);
  }
  spec.set_output_dir("out");
  return spec;
}

std::string job_file(const JobSpec& spec, const data::DataReport::Part& rows,
                     std::int64_t bad_rows) {
  std::string text =
      "# A job for Hone. `hone keys` describes every key, and flags win over this file.\n";
  if (bad_rows > 0) {
    text += fmt::format("# The data has {}, which `hone check` lists, and {} to train on.\n",
                        counted(bad_rows, "bad row"), counted(rows.rows(), "good one"));
  } else if (rows.rows() > 0) {
    text += fmt::format(
        "# The data has {} of {}. Half have at most {} tokens, and the longest has {}.\n",
        counted(rows.rows(), "row"), data::describe_shapes(rows), rows.lengths().p50(),
        rows.lengths().max());
  }
  const JobSpec others = hints();
  for (const spec::Field* field : spec::all_fields()) {
    if (spec::is_set(spec, *field)) {
      text += "\n" + spec::yaml_comment(*field) + spec::yaml_line(spec, *field);
    } else if (spec::is_set(others, *field)) {
      text += "\n" + spec::yaml_comment(*field) + "# " + spec::yaml_line(others, *field);
    }
  }
  return text;
}

// A recipe has made its choices, and may name data and a model that only its own machine has.
std::string job_file_from_recipe(const Options& options, const JobSpec& flags) {
  const client::Recipe recipe = client::Recipe::translate(expand_home(options.recipe));
  v1::Job job;
  JobSpec& spec = *job.mutable_spec() = recipe.spec();
  for (const spec::Field* field : spec::all_fields()) {
    if (spec::is_set(flags, *field)) JobSpec::GetReflection()->ClearField(&spec, field);
  }
  spec.MergeFrom(flags);
  if (spec.has_hub_token()) spec.set_hub_token("true");
  std::string text = job_file(spec, {}, 0);
  if (!recipe.left_out().empty()) text += "\n# Not carried over from the recipe:\n";
  for (const std::string& line : recipe.left_out()) {
    spdlog::warn("not carried over: {}", without_controls(line));
    text += fmt::format("# - {}\n", without_controls(line));
  }
  try {
    client::resolve_ahead(job);
  } catch (const Error& error) {
    spdlog::warn("warning: the job will be refused as it stands: {}", error.what());
  }
  return text;
}

std::string first_job_file(const Options& options, const v1::Job& job) {
  if (spec::first_job_reference(job)) {
    client::resolve_ahead(job);
    JobSpec spec = job.spec();
    if (spec.has_hub_token()) spec.set_hub_token("true");
    return job_file(spec, {}, 0);
  }
  DryRun run(job, options.stop);
  try {
    run.prepare();
  } catch (const Error& error) {
    const bool is_refused =
        error.code() == Code::kInvalidArgument || error.code() == Code::kFailedPrecondition;
    if (!is_refused || !run.is_located()) throw;
    spdlog::warn("warning: the job will be refused as it stands: {}", error.what());
  }

  const data::DataReport::Part& rows = data::find_part(run.report(), spec::kTrainKey);
  const JobSpec& resolved = run.task().job().spec();
  JobSpec spec = spec::trains(resolved) ? first_choices(job.spec(), resolved, rows) : JobSpec();
  spec.MergeFrom(job.spec());
  if (resolved.has_hub_token()) spec.set_hub_token("true");
  return job_file(spec, rows, run.report().bad_row_count());
}

}  // namespace

void init(const Options& options) {
  const fs::path path = expand_home(options.job_file);
  if (fs::exists(fs::symlink_status(path)))
    refuse("{} exists; choose another with --output", options.job_file);
  const v1::Job job = parse_job(options);
  write_file(path, options.recipe.empty() ? first_job_file(options, job)
                                          : job_file_from_recipe(options, job.spec()));
  spdlog::info("wrote {0}; try `hone check {0} --show 3`, and then `hone run {0}`",
               options.job_file);
}

}  // namespace hone::cli
