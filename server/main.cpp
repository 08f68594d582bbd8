#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include "common/base/health_file.h"
#include "common/base/program.h"
#include "common/base/text.h"
#include "server/admin/admin.h"
#include "server/serve.h"

namespace hone::server {
namespace {

void add_storage_flags(CLI::App& app, Flags& flags) {
  app.add_option("--data_dir", flags.data_dir,
                 "This server's folder, for all that is not stored elsewhere");
  app.add_option("--database", flags.database,
                 "postgresql://USER@HOST/NAME; unset, SQLite in --data_dir");
  app.add_option("--database_connections", flags.database_connections,
                 "The most that this server's calls use at once")
      ->check(CLI::Range(2, 1000));
  app.add_option("--blob_store", flags.blob_store,
                 "s3://BUCKET/PREFIX, with the AWS_* variables; unset, --data_dir");
  app.add_option("--signed_urls", flags.signed_urls,
                 "Whether large files may go straight to and from the bucket; auto, unless that "
                 "would lose TLS")
      ->check(CLI::IsMember({"auto", "always", "never"}));
}

void add_serving_flags(CLI::App& app, Flags& flags) {
  app.add_option("--listen", flags.listen,
                 "HOST:PORT or unix:PATH for gRPC; port 0 takes a free one");
  app.add_option("--metrics_listen", flags.metrics_listen, "HOST:PORT for /metrics, or none");
  app.add_option("--http_listen", flags.http_listen,
                 "HOST:PORT for the web page and OpenAI's API, or none")
      ->default_str(kDefaultHttpAddress);
  app.add_option(
         "--http_timeout_seconds", flags.http_timeout_seconds,
         "An HTTP client that takes this long over its headers, or pauses this long, is cut off")
      ->check(CLI::Range(1.0, 86400.0));
  app.add_option("--stop_seconds", flags.stop_seconds,
                 "After SIGTERM, HTTP requests have this long to end")
      ->check(CLI::Range(0.0, 86400.0));
  app.add_option("--chat_idle_seconds", flags.chat_idle_seconds,
                 "A model leaves its device after this long without a chat, or sooner for a job")
      ->check(CLI::Range(0.5, 1e9));
  app.add_option("--chat_wait_seconds", flags.chat_wait_seconds,
                 "A chat fails once its model has waited this long for a device")
      ->check(CLI::Range(0.0, 1e9));
  app.add_option("--credentials", flags.credentials,
                 "A folder with tls.crt, tls.key and the first tokens, as `init` makes it");
  app.add_flag("--mutual_tls", flags.mutual_tls,
               "Also demand a certificate that ca.crt has signed");
  app.add_flag("--insecure", flags.insecure,
               "Admit everyone without tokens, and listen beyond this machine even without TLS");
  app.add_option(
      "--secret_key_file", flags.secret_key_file,
      "The key that encrypts jobs' Hub tokens; unset, the server makes secret.key in --data_dir");
  app.add_option("--lease_seconds", flags.lease_seconds,
                 "A worker that is silent this long loses its job")
      ->check(CLI::Range(1.0, 1e9));
  app.add_option("--stall_seconds", flags.stall_seconds,
                 "A job that makes no progress this long is queued again; 0 is ten leases")
      ->check(CLI::Range(0.0, 1e9));
  app.add_option("--max_attempts", flags.max_attempts,
                 "A job fails after this many crashes, stalls and lost workers")
      ->check(CLI::Range(1, 1'000'000));
  app.add_option("--keep_days", flags.keep_days,
                 "Delete a job this long after it ends; 0 never does")
      ->check(CLI::Range(0.0, 1e6));
  app.add_option("--max_user_storage", flags.max_user_storage,
                 "The most that one user's files may take")
      ->transform(as_bytes())
      ->default_str("4TiB");
  app.add_option("--max_user_streams", flags.max_user_streams,
                 "The most logs and transfers that one user may have open")
      ->check(CLI::PositiveNumber);
  add_log_flags(app);
}

int report_audit(const Flags& flags) {
  const std::vector<std::string> findings = audit(location_of(flags));
  for (const std::string& finding : findings) fmt::print("{}\n", finding);
  if (findings.empty())
    spdlog::info("{} is whole", flags.database.empty() ? flags.data_dir : "the service");
  return findings.empty() ? 0 : 1;
}

void report_copy(const char* what, const BlobsCopied& copied, const std::string& advice) {
  if (!copied.lost.empty()) {
    fail(Code::kDataLoss, "the {} is made, but these blobs are damaged or missing in it: {}", what,
         fmt::join(copied.lost, ", "));
  }
  spdlog::info("the {} is made, with {} of {}; {}", what, counted(copied.files, "new file"),
               format_bytes(copied.bytes), advice);
}

int run(int argc, char** argv) {
  Flags flags;
  CLI::App app("Keeps the queue of jobs, their logs and their files. Without a command, it serves.",
               "hone-server");
  app.option_defaults()->always_capture_default()->take_last();
  app.require_subcommand(0, 1)->fallthrough();
  add_storage_flags(app, flags);
  add_serving_flags(app, flags);

  std::string output_dir;
  std::vector<std::string> hosts;
  int days = 3650;
  CLI::App* init = app.add_subcommand("init", "Make certificates and the first tokens");
  init->add_option("--output_dir", output_dir, "A new folder for them")->required();
  init->add_option("--host", hosts, "The server's names and addresses, beside localhost")
      ->delimiter(',')
      ->take_all();
  init->add_option("--days", days, "How long the certificates last")->check(CLI::Range(1, 36500));
  CLI::App* backup =
      app.add_subcommand("backup", "Copy all that is stored into a folder, also while servers run");
  backup
      ->add_option("--output_dir", output_dir,
                   "A new folder, or an earlier backup to bring up to date")
      ->required();
  CLI::App* check = app.add_subcommand("audit", "Check every record and blob");
  CLI::App* move =
      app.add_subcommand("migrate", "Copy --data_dir into --database and --blob_store");
  for (CLI::App* command : {backup, check, move})
    command->footer("It takes --data_dir, --database and --blob_store as a server does.");
  move->footer(move->get_footer() + "\n--secret_key_file names the key of the servers to come.");
  const CLI::App* health =
      app.add_subcommand("health", "Exit 0 only if a server is at work in --data_dir");

  return run_program(app, argc, argv, [&] {
    // A folder that was there may be open to others, and all that goes into it is secret.
    ::umask(S_IRWXG | S_IRWXO);
    rpc::set_up_grpc();
    if (check->parsed()) return report_audit(flags);
    if (init->parsed()) {
      make_first_credentials(output_dir, hosts, days);
      fmt::print(stderr,
                 "pass {0}/server, {0}/worker and {0}/admin as --credentials to hone-server, "
                 "hone-worker and hone\n",
                 output_dir);
    } else if (backup->parsed()) {
      report_copy("backup", back_up(location_of(flags), output_dir),
                  fmt::format("to restore it, serve {} as --data_dir, or migrate it", output_dir));
    } else if (move->parsed()) {
      const fs::path key_file =
          flags.secret_key_file.value_or(fs::path(flags.data_dir) / kSecretKeyFile);
      report_copy("migration", migrate(location_of(flags), flags.secret_key_file),
                  fmt::format("give each server {} as its --secret_key_file", key_file.string()));
    } else if (health->parsed()) {
      HealthFile::check(flags.data_dir);
    } else {
      serve(flags);
    }
    return 0;
  });
}

}  // namespace
}  // namespace hone::server

int main(int argc, char** argv) { return hone::server::run(argc, argv); }
