// `hone init`: a job file with the user's keys, and first choices for the others.
#include <spdlog/spdlog.h>

#include "client/cli/commands.h"
#include "client/cli/dry_run.h"
#include "common/base/text.h"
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
  if (rows.rows() >= kRowsToHoldOut && !given.has_do_eval() &&
      !spec::has_part(resolved, spec::kValidationKey)) {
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

}  // namespace

void init(const Options& options) {
  const fs::path path = expand_home(options.job_file);
  if (fs::exists(fs::symlink_status(path)))
    refuse("{} exists; choose another with --output", options.job_file);
  const v1::Job job = parse_job(options);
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
  write_file(path, job_file(spec, rows, run.report().bad_row_count()));
  spdlog::info("wrote {0}; try `hone check {0} --show 3`, and then `hone run {0}`",
               options.job_file);
}

}  // namespace hone::cli
