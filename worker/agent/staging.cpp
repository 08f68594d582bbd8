#include "worker/agent/staging.h"

#include "common/base/hash_cache.h"
#include "common/formats/checkpoint_folder.h"
#include "common/spec/resolve.h"

namespace hone::agent {
namespace {

std::string key_of(const v1::File& file) { return file.path().substr(0, file.path().find('/')); }

bool names_model(const std::string& key) {
  return key == spec::kTowersKey || std::ranges::count(spec::kModelKeys, key) > 0;
}

struct Stager {
  const Context& context;
  const rpc::Transfers& transfers;
  const fs::path& folder;
  const std::function<void(const std::string&)>& warn;
  const std::stop_token& stop;
  Staged staged;
  internal::Task& task = staged.task;

  // Models are large and come again, so they are kept between jobs. So is any file that several
  // ranks may need, which then share one copy.
  void download(const v1::File& file, const fs::path& target) {
    const std::string key = key_of(file);
    const bool is_model = names_model(key) && key != spec::kAdapterKey;
    const bool is_shared = task.job().spec().num_processes() > 1 &&
                           task.job().state() != v1::Job::PREPARING &&
                           context.identity.devices_size() > 1;
    if (!is_model && !is_shared) return transfers.download(file, target, stop);
    const fs::path entry = context.cache.blob_entry(file.sha256());
    const fs::path content = entry / "content";
    staged.in_use.push_back(context.cache.use(entry));
    const File lock = File::for_writing(entry / "lock");
    lock.lock(stop);
    if (fs::exists(content) &&
        HashCache(context.cache.hash_cache()).sha256_of(content, stop) != file.sha256()) {
      warn(fmt::format("the worker's cached {} is damaged, so it is fetched again", file.path()));
      fs::remove(content);
    }
    if (!fs::exists(content)) transfers.download(file, content, stop);
    // A hard link would count as a change to the file.
    fs::create_symlink(content, make_folder(target.parent_path()) / target.filename());
  }

  fs::path download_all(const Files& files, const fs::path& target) {
    for (const v1::File& file : files) download(file, target / checked_relative(file.path()));
    return target;
  }

  // A preparation needs the data files, and what a checkpoint pins; an attempt needs their tokens,
  // and where to go on from.
  void stage_uploads(const v1::ClaimJobResponse& claim) {
    const bool preparing = claim.job().state() == v1::Job::PREPARING;
    auto& inputs = *task.mutable_inputs();
    for (const v1::File& file : claim.job().inputs()) {
      const std::string key = key_of(file);
      const bool is_model = names_model(key);
      const bool is_data = !is_model && key != spec::kResumeKey;
      const bool is_state = file.path() == fs::path(spec::kResumeKey) / kResumeStateFile;
      const bool wanted =
          is_model || (preparing ? is_data || is_state : !is_data && !claim.has_checkpoint());
      if (!wanted) continue;
      const fs::path target = folder / "inputs" / checked_relative(file.path());
      download(file, target);
      if (is_data && key != spec::kImagesKey) {
        internal::Task::DataFile& upload = *task.add_uploads();
        upload.set_name(file.path());
        upload.set_path(target);
      } else {
        inputs[key] = folder / "inputs" / key;
      }
    }
    if (preparing) return;
    task.set_prepared_dir(download_all(claim.prepared(), folder / "prepared"));
    task.set_resumes_itself(claim.has_checkpoint());
    if (claim.has_checkpoint())
      inputs[spec::kResumeKey] = download_all(claim.checkpoint().files(), folder / "checkpoint");
  }

  // What a job's own token fetches goes to a cache of that token's, so no other job is served from
  // it.
  void grant_access(const std::string& job_token) {
    internal::Task::Access& access = *task.mutable_access();
    const bool borrows = job_token.empty() && context.shared_login;
    access.set_hub_token(borrows ? context.shared_login->token : job_token);
    access.set_hub_cache(borrows ? context.shared_login->cache
                                 : context.cache.hub_cache_for(job_token));
    access.set_model_root(context.identity.model_root());
    access.set_work_dir(context.work_dir);
    access.set_dataset_bytes(context.dataset_bytes);
    access.set_hash_cache(context.cache.hash_cache());
  }
};

}  // namespace

Staged stage(const Context& context, const v1::ClaimJobResponse& claim,
             const rpc::Transfers& transfers, const fs::path& folder,
             const std::function<void(const std::string&)>& warn, const std::stop_token& stop) {
  Stager stager{context, transfers, folder, warn, stop};
  *stager.task.mutable_job() = claim.job();
  stager.task.set_scratch_dir(make_folder(folder / "scratch"));
  stager.task.set_output_dir(make_folder(folder / "output"));
  stager.task.set_threads(context.threads);
  stager.task.set_snapshot_bytes(context.snapshot_bytes);
  stager.task.set_feature_cache_bytes(context.feature_cache_bytes);
  stager.task.set_token_cache(context.token_cache.value_or(context.cache.token_cache()));
  stager.grant_access(claim.hub_token());
  stager.stage_uploads(claim);
  return std::move(stager.staged);
}

}  // namespace hone::agent
