#include <absl/strings/ascii.h>
#include <spdlog/spdlog.h>

#include "arch/families/families.h"
#include "client/cli/commands.h"
#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/program.h"
#include "common/base/stop.h"
#include "common/base/text.h"
#include "common/rpc/connection.h"
#include "common/spec/reference.h"
#include "common/spec/resolve.h"

namespace hone::cli {
namespace {

class CommandLine {
 public:
  CommandLine() {
    app_.require_subcommand(1);
    app_.option_defaults()->take_last();
    add_training_commands();
    add_job_commands();
    add_generate();
    add_predict();
    add_export();
    add_push();
    add_administration();
    add_user_commands();
    add("keys", "Print the reference of job keys, in Markdown",
        [](const Options&) { fmt::print("{}", spec::reference_page()); });
    add("families", "Print the table of model families, in Markdown",
        [](const Options&) { fmt::print("{}", arch::families_page()); });
    add("prepare", "", serve_dry_runs)->group("");
    add("tables", "", print_tables)->group("");
  }

  int run(int argc, char** argv) {
    return run_program(app_, argc, argv, [&] {
      log_messages_alone();
      options_.stop = stop_on_signal();
      rpc::set_up_grpc();
      const CLI::App* chosen = &app_;
      while (!chosen->get_subcommands().empty()) chosen = chosen->get_subcommands().front();
      options_.spec_arguments = chosen->remaining();
      commands_.at(chosen)(options_);
      return 0;
    });
  }

 private:
  using Command = void (*)(const Options&);

  CLI::App* add(const std::string& name, const std::string& description, Command command,
                CLI::App* parent = nullptr) {
    // A command under another takes that one's flags too.
    CLI::App* sub = parent ? parent->add_subcommand(name, description)->fallthrough()
                           : app_.add_subcommand(name, description);
    commands_[sub] = command;
    return sub;
  }

  CLI::App* with_json(CLI::App* sub) {
    sub->add_flag("--json", options_.json, "Print data as JSON");
    return sub;
  }

  CLI::App* add_remote(const std::string& name, const std::string& description, Command command) {
    CLI::App* sub = with_json(add(name, description, command));
    sub->add_option("--server", options_.server, "The server's HOST:PORT, or several with commas")
        ->capture_default_str()
        ->each([&](const std::string&) { options_.server_is_named = true; });
    sub->add_option("--credentials", options_.credentials,
                    "A folder with ca.crt and a token; HONE_TOKEN takes the token's place");
    return sub;
  }

  CLI::App* add_for_job(const std::string& name, const std::string& description, Command command) {
    CLI::App* sub = add_remote(name, description, command);
    sub->add_option("JOB", options_.job, "The job's id, or its run_name")->required();
    return sub;
  }

  void add_device_flag(CLI::App* sub) {
    sub->add_option("--device", options_.device,
                    "Where to run here: a list of cpu, cuda:N and standin, one for each rank");
    sub->add_option("--threads", options_.threads,
                    "For each rank here (OMP_NUM_THREADS, or a share of the cores)")
        ->check(CLI::PositiveNumber);
  }

  void add_training_commands() {
    CLI::App* here =
        with_json(add("run", "Train here, and write the result to --output_dir", cli::run));
    add_device_flag(here);
    CLI::App* queued =
        add_remote("submit", "Upload a job's files and queue it; prints its id", submit);
    queued->add_option("--request_id", options_.request_id,
                       "A repeat with the same id gives the same job");
    queued->add_flag("-f,--follow", options_.follow,
                     "Follow the job to its end, and run its reward_command");
    CLI::App* dry = add_remote(
        "check", "Check a job's keys and rows, without weights; only job:ID needs a server", check);
    dry->add_option("--dump", options_.dump_file,
                    "Write each training example's ids and labels to this file");
    dry->add_option_function<int>(
           "--show", [this](int count) { options_.check.set_show(count); },
           "Print this many training examples, with what is learnt marked")
        ->check(CLI::NonNegativeNumber);
    dry->add_option_function<std::int64_t>(
           "--max_device_memory",
           [this](std::int64_t bytes) { options_.check.set_device_memory_bytes(bytes); },
           "Plan for devices of this size, such as 24GiB, and not for this CPU and a GPU of 80GiB")
        ->transform(as_bytes());
    CLI::App* first = add("init", "Write a commented job file for a model and its data", init);
    first->add_option("--output", options_.job_file, "The job file")->capture_default_str();
    first->add_option("--from", options_.recipe,
                      "Translate this recipe of Axolotl or LLaMA-Factory");
    for (CLI::App* sub : {here, queued, add_sweep(), dry, first}) {
      sub->allow_extras()->footer([] {
        return "The job is an optional YAML or JSON file followed by these keys as flags, which "
               "win.\n" +
               spec::help_text();
      });
    }
  }

  CLI::App* add_sweep() {
    CLI::App* sub =
        add_remote("sweep", "Submit a job for each combination of settings, and rank them", sweep);
    sub->add_option("--over", options_.axes, "KEY=A,B: the values to try; may be repeated")
        ->required()
        ->allow_extra_args(false)
        ->take_all();
    sub->add_flag("--stop_behind", options_.stop_behind,
                  "Cancel a run whose evaluations are worse than the median of the others'");
    sub->add_option("--output", options_.report_file, "The report's file")->capture_default_str();
    return sub;
  }

  void add_listing() {
    CLI::App* sub = add_remote("jobs", "List jobs, newest first", list_jobs);
    v1::ListJobsRequest& filter = options_.filter;
    sub->add_option("--limit", options_.limit, "The most to list; 0 for all")
        ->capture_default_str();
    sub->add_option_function<std::vector<std::string>>(
           "--state",
           [&](const std::vector<std::string>& names) {
             for (const std::string& name : names)
               filter.add_states(
                   static_cast<v1::Job::State>(v1::Job::State_descriptor()
                                                   ->FindValueByName(absl::AsciiStrToUpper(name))
                                                   ->number()));
           },
           "Only those in these states")
        ->delimiter(',')
        ->take_all()
        ->check(CLI::IsMember(
            {"preparing", "queued", "running", "paused", "succeeded", "failed", "cancelled"},
            CLI::ignore_case));
    sub->add_option_function<std::string>(
           "--kind",
           [&](const std::string& name) {
             filter.set_kind(
                 static_cast<v1::Job::Kind>(v1::Job::Kind_descriptor()
                                                ->FindValueByName(absl::AsciiStrToUpper(name))
                                                ->number()));
           },
           "Only those of this kind")
        ->check(CLI::IsMember({"train", "generate", "export", "check"}, CLI::ignore_case));
    sub->add_option_function<std::string>(
        "--owner",
        [&](const std::string& user) { filter.set_owner(checked_utf8(user, "--owner")); },
        "Only this user's");
    sub->add_option_function<std::string>(
        "--search",
        [&](const std::string& text) { filter.set_search(checked_utf8(text, "--search")); },
        "Only those with this text in their name or their model's");
  }

  void add_push() {
    CLI::App* sub =
        add_remote("push", "Upload a result to the Hub, privately unless told otherwise", push);
    sub->allow_extras()->footer(
        "Name a folder or job:ID first, or a job with --job.\n"
        "These job keys say where it goes: hub_model_id, hub_private_repo, hub_revision, "
        "hub_token.");
    sub->add_option("--job", options_.job, "Push this job's result");
  }

  void add_job_commands() {
    add_listing();
    add_for_job("status", "Show where a job is", status);
    CLI::App* log = add_for_job("logs", "Print a job's log", logs);
    log->add_flag("-f,--follow", options_.follow, "Go on until the job ends; Ctrl-C only detaches");
    log->add_flag("--all", options_.all_events, "Also the steps that were lost and done again");
    log->add_option("--format", options_.format, "csv has only the figures (text)")
        ->check(CLI::IsMember({"text", "csv", "jsonl"}));
    add_remote("wait", "Follow jobs to their end; exits 0 only if all succeeded", wait)
        ->add_option("JOB", options_.jobs, "The jobs' ids or names")
        ->required()
        ->take_all();
    add_for_job("score", "Compute a job's rewards here, and follow it to its end", score)
        ->add_option("--reward_command", options_.reward_command,
                     "A shell command that prints a reward for each JSON line")
        ->required()
        // Only what is typed here ever runs.
        ->configurable(false);
    add_for_job("cancel", "End a job, and keep its checkpoints", cancel);
    add_for_job("pause", "Save a job at the end of its step, and set it aside", pause);
    add_for_job("resume", "Queue a paused, failed or cancelled job again", resume);
    add_for_job("delete", "Delete a job that is paused or has ended, with its files", remove);
    add_for_job("checkpoints", "List a job's checkpoints", list_checkpoints);

    CLI::App* fetch = add_for_job("download", "Fetch a job's result, or a checkpoint", download);
    fetch->add_option("--output_dir", options_.output_dir, "Where to write it")->required();
    fetch->add_option("--step", options_.step,
                      "Fetch this checkpoint, as checkpoint-STEP in the folder");
    fetch->add_flag("--overwrite_output_dir", options_.overwrite, "Replace an earlier result");

    CLI::App* page =
        add_remote("report", "Write an HTML page that shows and compares jobs", report);
    page->add_option("JOB", options_.jobs, "The jobs' ids or names, or folders of results")
        ->required()
        ->take_all();
    page->add_option("--output", options_.report_file, "The page's file")->capture_default_str();
  }

  void add_administration() {
    add_remote("doctor", "Check this machine, the Hub and the server, and say what to fix", doctor)
        ->add_option("--device", options_.device,
                     "Instead, run the self-test on this device: cpu, cuda:N or standin")
        // A worker's machine has HONE_DEVICE set, and must still get the whole check.
        ->configurable(false);

    CLI::App* workers = add_remote("workers", "List the connected workers", list_workers);
    CLI::App* drained =
        add("drain", "Let a worker finish its jobs, and give it no more", drain, workers);
    drained->add_option("WORKER", options_.name, "The worker's name")->required();
    CLI::Option* wait =
        drained->add_flag("--wait", options_.wait, "Return only once it has no job");
    drained->add_flag("--undo", options_.undo, "Let it take jobs again")->excludes(wait);

    CLI::App* tokens = add_remote("tokens", "List the tokens", list_tokens);
    CLI::App* created = add("create", "Make a token, and print its secret", create_token, tokens);
    created->add_option("USER", options_.name, "Whose it is")->required();
    created->add_option("--role", options_.role, "What it may do")
        ->check(CLI::IsMember({"admin", "user", "viewer", "worker"}))
        ->capture_default_str();
    created
        ->add_option("--max_priority", options_.max_priority,
                     "The most that a user's priority counts for against other users' jobs")
        ->capture_default_str();
    created->add_option("--output_dir", options_.output_dir,
                        "Write a --credentials folder instead of printing the secret");
    add("revoke", "End a token at once", revoke_token, tokens)
        ->add_option("TOKEN", options_.name, "The token's id")
        ->required();
    add("list", "List the tokens", list_tokens, tokens);
  }

  void add_user_commands() {
    CLI::App* shared = add_for_job("share", "Let other users read a job and use its result", share);
    shared->add_option("USER", options_.users, "Their names")
        ->required()
        ->delimiter(',')
        ->take_all();
    shared->add_flag("--undo", options_.undo, "Take that away from them again");

    CLI::App* users = add_remote("users", "List the users, with their device-hours", list_users);
    users->add_option_function<std::string>(
        "--since",
        [&](const std::string& day) {
          options_.period.set_first_day(checked_utf8(day, "--since"));
        },
        "Count hours from this day on, as YYYY-MM-DD in UTC");
    users->add_option_function<std::string>(
        "--until",
        [&](const std::string& day) { options_.period.set_last_day(checked_utf8(day, "--until")); },
        "Count them up to the end of this day");
    CLI::App* limited =
        add("limit", "Cap the devices that a user holds at once", limit_user, users);
    limited->add_option("USER", options_.name, "Their name")->required();
    limited->add_option("--max_devices", options_.max_devices, "The cap")
        ->check(CLI::NonNegativeNumber)
        ->excludes(limited->add_flag("--undo", options_.undo, "Lift the cap"));
  }

  // A command that has a model answer, here or on a worker.
  CLI::App* add_answering(const std::string& name, const std::string& description, Command command,
                          const std::vector<std::string>& keys) {
    CLI::App* sub = add_remote(name, description, command);
    sub->allow_extras()->footer(
        "Name a folder or a Hub id with --model to run here, or a job with --job to run on a "
        "worker.\n"
        "These job keys also apply: " +
        fmt::to_string(fmt::join(keys, ", ")) + ".");
    sub->add_option("--job", options_.job, "Use this job's result");
    add_device_flag(sub);
    add_sampling_flags(sub);
    return sub;
  }

  void add_predict() {
    std::vector<std::string> keys = spec::keys_of(v1::Job::GENERATE);
    std::ranges::remove_copy(spec::keys_of_file(), std::back_inserter(keys), spec::kTestKey);
    CLI::App* sub = add_answering(
        "predict", "Write answers, classes or scores for every row of a file", predict, keys);
    sub->add_option("--input", options_.input, "The rows, in any format that training reads")
        ->required();
    sub->add_option("--output", options_.output, "The JSON Lines file to write")->required();
    sub->add_flag("--overwrite", options_.overwrite, "Replace what is there");
  }

  void add_generate() {
    CLI::App* sub = add_answering("generate", "Try a model or an adapter, here or on a worker",
                                  generate, spec::keys_of(v1::Job::GENERATE));
    sub->add_option("--prompt", options_.prompts, "What to ask; may be repeated")
        ->allow_extra_args(false)
        ->take_all();
    sub->add_option("--image", options_.images,
                    "A picture that each --prompt is about; may be repeated")
        ->allow_extra_args(false)
        ->take_all();
    sub->add_option("--messages", options_.messages_file,
                    "A JSON or JSON Lines file of conversations")
        ->excludes("--image");
  }

  void add_sampling_flags(CLI::App* sub) {
    v1::Generation& settings = options_.generation;
    sub->add_option_function<int>(
        "--max_new_tokens", [&](int value) { settings.set_max_new_tokens(value); },
        "The most tokens in an answer (by the model's generation config, or 256)");
    sub->add_option_function<double>(
        "--temperature", [&](double value) { settings.set_temperature(value); },
        "0 takes the likeliest token; above 0, tokens are sampled by --seed (0)");
    sub->add_option_function<int>(
        "--top_k", [&](int value) { settings.set_top_k(value); },
        "Sample from this many of the likeliest tokens (all)");
    sub->add_option_function<double>(
        "--top_p", [&](double value) { settings.set_top_p(value); },
        "Sample from the fewest tokens that hold this much probability (1)");
    sub->add_option_function<double>(
        "--min_p", [&](double value) { settings.set_min_p(value); },
        "Leave out the tokens that are less likely than this share of the likeliest (0)");
    sub->add_option_function<double>(
        "--repetition_penalty", [&](double value) { settings.set_repetition_penalty(value); },
        "Above 1, tokens that have been there are less likely (by the model's generation config)");
    sub->add_option_function<std::vector<std::string>>(
           "--stop",
           [&](const std::vector<std::string>& texts) {
             for (const std::string& text : texts) settings.add_stop(checked_utf8(text, "--stop"));
           },
           "End an answer before this text; may be repeated")
        ->allow_extra_args(false)
        ->take_all();
    sub->add_option_function<int>(
        "-n,--n", [&](int value) { settings.set_n(value); }, "The answers to each prompt (1)");
    sub->add_option_function<int>(
        "--logprobs", [&](int value) { settings.set_logprobs(value); },
        "In JSON, give each token's log probability, and those of so many of the likeliest");
  }

  void add_export() {
    CLI::App* sub =
        add_remote("export", "Write a model, with its adapter merged in, as a folder or as GGUF",
                   export_model);
    sub->allow_extras()->footer(
        "Name a folder or a Hub id first to run here, or a job with --job to run on a worker.\n"
        "These job keys also apply: " +
        fmt::to_string(fmt::join(spec::keys_of(v1::Job::EXPORT), ", ")) + ".");
    sub->add_option("--job", options_.job, "Use this job's result");
    sub->add_option(
           "--format", *options_.conversion.mutable_format(),
           "merged for a Hugging Face folder, gguf, gguf_adapter for the adapter alone, or ollama")
        ->required();
    sub->add_option(
        "--type,--dtype,--outtype", *options_.conversion.mutable_type(),
        "f32, f16, bf16, or for GGUF q8_0 or q4_k_m (a folder takes its base's, and GGUF f16)");
    sub->add_option("--output", options_.output,
                    "The folder or the file to write; without it, the export stays on the server");
    sub->add_flag("--overwrite", options_.overwrite, "Replace what is there");
  }

  CLI::App app_{"Fine-tunes language models, here or on a server's workers.", "hone"};
  Options options_;
  std::map<const CLI::App*, Command> commands_;
};

}  // namespace
}  // namespace hone::cli

int main(int argc, char** argv) { return hone::cli::CommandLine().run(argc, argv); }
