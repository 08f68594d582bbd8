#include "server/service/chat_sessions.h"

#include "common/base/hash.h"
#include "common/base/proto_json.h"
#include "common/spec/job_reference.h"
#include "common/spec/resolve.h"
#include "server/base/placement.h"
#include "server/service/dispatcher.h"
#include "server/service/job_queue.h"

namespace hone::server {
namespace {

// Long enough for a client's next chat, or its retry of one.
constexpr Seconds kBetweenChats{2};

Files take_inputs(v1::Job& job, const std::string& key) {
  Files taken = inputs_under(job, key);
  auto& inputs = *job.mutable_inputs();
  const auto is_under = [&](const v1::File& file) { return file.path().starts_with(key + "/"); };
  inputs.erase(std::remove_if(inputs.begin(), inputs.end(), is_under), inputs.end());
  return taken;
}

// Makes it a job of the model that `trained` began from, rounded as in that training.
void go_back_to_base(v1::Job& job, const v1::Job& trained) {
  v1::JobSpec& own = *job.mutable_spec();
  const v1::JobSpec& theirs = trained.spec();
  own.clear_adapter_name_or_path();
  own.set_model_name_or_path(theirs.model_name_or_path());
  own.clear_model_revision();
  if (!trained.summary().model_commit().empty())
    own.set_model_revision(trained.summary().model_commit());
  if (theirs.load_in_8bit() && !own.has_load_in_8bit()) own.set_load_in_8bit(true);
  if (theirs.load_in_4bit() && !own.has_load_in_4bit()) {
    own.set_load_in_4bit(true);
    own.set_use_bnb_nested_quant(theirs.use_bnb_nested_quant());
  }
  job.clear_lineage();
  job.clear_inputs();
  for (const v1::File& file : trained.inputs()) {
    if (file.path().starts_with(spec::kModelKey + std::string("/"))) *job.add_inputs() = file;
  }
  own.clear_vision_tower_aux_list();
  take_towers_of_base(job, trained);
}

// Adapters that differ in these can then share a job.
void move_template_variables(v1::JobSpec& settings, v1::Chat& chat) {
  if (!settings.has_chat_template_kwargs()) return;
  Json variables = parse_object(settings.chat_template_kwargs(), "chat_template_kwargs");
  settings.clear_chat_template_kwargs();
  Json row = parse_object(chat.row(), "");
  variables.update(row.value("chat_template_kwargs", Json::object()));
  row["chat_template_kwargs"] = variables;
  chat.set_row(row.dump());
}

// The first job that waits for the holder's device.
std::optional<v1::Job> find_rival(ServerState& server, const JobRecord& holder) {
  const std::shared_ptr<const Roster> roster = server.fleet.roster();
  const std::vector<v1::Worker>& workers = roster->workers;
  const auto worker = std::ranges::find(workers, holder.job().worker(), &v1::Worker::name);
  if (worker == workers.end()) return std::nullopt;
  const auto device = std::ranges::find(worker->devices(), holder.device(), &v1::Device::id);
  if (device == worker->devices().end()) return std::nullopt;
  const std::vector<v1::Job> first = server.store.read([&](Tables& tables) {
    return tables.line.first(v1::Job::QUEUED, INT64_MIN, 1, [&](const v1::Job& job) {
      if (why_not(job, *worker, *device) || Scorers::lacks_one(tables, job)) return false;
      const auto verdict = roster->judge(job);
      return verdict->obstacle.empty() && !(is_cpu(*device) && verdict->waits_for_gpu);
    });
  });
  return first.empty() ? std::nullopt : std::optional(first.front());
}

bool outranks(const v1::Job& one, const v1::Job& other) {
  return one.owner() == other.owner() ? one.spec().priority() > other.spec().priority()
                                      : shared_priority(one) > shared_priority(other);
}

// Unless it has come to life again since `seen`.
void remove_chat_job(ServerState& server, const JobRecord& seen) {
  const JobId id = job_id(seen.job().name());
  const auto find = [&](Tables& tables) {
    const std::optional<JobRecord> record = tables.jobs.find(id);
    return record && record->job().state() == seen.job().state() ? record : std::nullopt;
  };
  const auto removed = server.change(find, [](JobChange& change) {
    if (!is_final(change.record().job().state())) change.cancel();
    change.remove();
  });
  if (removed) server.chats.forget(id);
}

}  // namespace

ChatCall::ChatCall(Call call, const v1::JobSpec& settings, bool wants_base, v1::Chat chat)
    : call_(std::move(call)), chat_(std::move(chat)) {
  Problems problems;
  spec::check_sampling(chat_.generation(), problems);
  problems.refuse_if_any();

  const JobQueue queue(call_.server, call_.caller);
  v1::Job given;
  given.set_kind(v1::Job::CHAT);
  *given.mutable_spec() = settings;
  session_ = queue.check(given);
  v1::Job& job = *session_.record.mutable_job();
  if (const auto reference = spec::JobReference::parse(settings.model_name_or_path())) {
    const v1::Job trained = queue.get(queue.id_of("jobs/" + reference->job));
    const bool is_guest =
        !wants_base && trained.summary().shares_base() && spec::has_input(job, spec::kAdapterKey);
    if (is_guest) *chat_.mutable_adapter() = take_inputs(job, spec::kAdapterKey);
    if (is_guest || wants_base) go_back_to_base(job, trained);
  }
  move_template_variables(*job.mutable_spec(), chat_);
  join();
}

void ChatCall::join() {
  ServerState& server = call_.server;
  const std::string& user = call_.caller.user();
  const std::string request_id = "chat/" + sha256(canonical_bytes(session_.record.job()));
  std::optional<JobRecord> record = server.store.read(
      [&](Tables& tables) { return tables.jobs.find_by_request(user, request_id); });
  if (record && record->job().kind() != v1::Job::CHAT)
    fail(Code::kAlreadyExists, "{} has the request id of a chat", record->job().name());
  if (record && is_final(record->job().state())) remove_chat_job(server, *record);
  if (!record || is_final(record->job().state()))
    record = JobQueue(server, call_.caller).create(session_, request_id);

  const BlobOwner owner{user, job_id(record->job().name())};
  const auto lacks_adapter = [&](Tables& tables) {
    return tables.jobs.find(owner.job) &&
           !std::ranges::all_of(chat_.adapter(), [&](const v1::File& file) {
             return tables.references.has(owner, file.sha256());
           });
  };
  if (!chat_.adapter().empty() && server.store.read(lacks_adapter)) {
    server.store.write([&](Tables& tables) {
      if (!lacks_adapter(tables)) return;
      for (const v1::File& file : chat_.adapter()) {
        if (!may_use(call_.caller, file.sha256(), tables.references))
          fail(Code::kNotFound, "the model has been deleted");
      }
      tables.references.add(owner, part::kGuests, chat_.adapter());
    });
  }
  chat_.set_id(random_id());
  exchange_.emplace(server.chats, owner.job, chat_);
}

std::vector<v1::ChatPiece> ChatCall::next() {
  call_.require_present();
  constexpr Seconds kBetweenLooks{0.1};
  std::vector<v1::ChatPiece> pieces = exchange_->take(kBetweenLooks);
  // Other chats' pieces wake it too.
  if (pieces.empty() && since_checked_.seconds() >= kBetweenLooks.count()) {
    since_checked_ = {};
    check_job();
  }
  return pieces;
}

void ChatCall::check_job() {
  ServerState& server = call_.server;
  const JobId id = exchange_->job();
  JobRecord record;
  const auto [is_broken_off, is_held_back] = server.store.read([&](Tables& tables) {
    record = tables.jobs.find(id).value_or(JobRecord());
    return std::pair(exchange_->is_broken_off(tables, record.lease_id()),
                     exchange_->is_held_back(tables));
  });
  const v1::Job& job = record.job();
  if (is_broken_off)
    fail(Code::kUnavailable, "the answer broke off, as the model lost its device: {}",
         job.last_interruption().reason());
  if (job.state() == v1::Job::FAILED) {
    if (job.last_interruption().cause() == v1::Interruption::JOB_FAULT)
      fail(Code::kNotFound, "{}", job.state_reason());
    fail(Code::kInternal, "the model could not answer: {}", job.state_reason());
  }
  if (job.state() == v1::Job::CANCELLED) fail(Code::kAborted, "job {} was cancelled", id);
  // It was leaving as this chat came.
  if (!record.has_job() || job.state() == v1::Job::SUCCEEDED) return join();

  if (!record.lease_id().empty() && !is_held_back) since_served_ = {};
  if (Seconds(since_served_.seconds()) <= server.options.chat_wait) return;
  const std::string reason = JobQueue(server, call_.caller).get(id).waiting_reason();
  fail(Code::kUnavailable,
       "the model has waited {:g} s for a device: {}. A chat displaces only jobs under its "
       "hone.priority, which against other users counts up to its token's max_priority",
       server.options.chat_wait.count(), reason.empty() ? "another job's turn has come" : reason);
}

v1::PullChatsResponse pull_chats(const Call& call, const v1::PullChatsRequest& request) {
  ServerState& server = call.server;
  const JobId id = job_id(request.lease().job());
  JobRecord record;
  const bool is_drained = server.store.read([&](Tables& tables) {
    record = require_lease(tables.jobs.find(id), request.lease().id(), call.caller, 0);
    return tables.fleet.is_drained(record.job().worker());
  });
  if (record.job().kind() != v1::Job::CHAT) refuse("job {} is not of the kind CHAT", id);
  const std::optional<v1::Job> rival = find_rival(server, record);
  v1::PullChatsResponse response =
      server.chats.pull(record, request, is_drained || (rival && !outranks(record.job(), *rival)));
  const Seconds patience = rival ? kBetweenChats / 4 : server.options.chat_idle;
  if (response.chats().empty() && server.chats.idle_time(id) > patience) response.set_leave(true);
  return response;
}

void sweep_chats(ServerState& server) {
  server.chats.drop_lapsed();
  for (const JobRecord& record :
       server.store.read([](Tables& tables) { return tables.jobs.chats(); })) {
    // A model that is being fetched may take longer than a client waits.
    if (record.lease_id().empty() &&
        server.chats.idle_time(job_id(record.job().name())) > kBetweenChats)
      remove_chat_job(server, record);
  }
}

}  // namespace hone::server
