#pragma once

#include "hone/v1/worker_service.pb.h"
#include "server/store/job_table.h"

namespace hone::server {

// A chat that somebody waits for.
struct ChatRecord {
  std::string id;
  JobId job;
  std::int64_t answers;
  // Under which it was last given out, and whose token has that.
  std::string lease_id;
  std::string lease_holder;
  // 0 until its first piece.
  std::int64_t last_push;
};

// The chats on their way to the workers of CHAT jobs, and the answers on their way back.
class ChatTable {
 public:
  // What a CHAT job's chats have in common.
  struct Line {
    // Since its last chat went.
    Seconds unused{0};
    // Since another job has wanted its device.
    std::optional<Seconds> rivalled;
  };

  explicit ChatTable(Database& database) : database_(database) {}

  // It lapses after `term`, unless it is renewed.
  void add(JobId job, const v1::Chat& chat, Seconds term);
  void renew(const std::string& id, Seconds term);
  void remove(const std::string& id);
  std::vector<std::string> lapsed();

  // In a write, this locks it.
  std::optional<ChatRecord> find(const std::string& id);
  // Oldest first.
  std::vector<ChatRecord> of_job(JobId job);
  std::optional<v1::Chat> give_out(const std::string& id, const std::string& lease_id,
                                   const std::string& lease_holder);

  // `push` has only this chat's pieces.
  void add_push(const std::string& id, const v1::PushChatsRequest& push);
  std::vector<v1::PushChatsRequest> pushes_after(const std::string& id, std::int64_t number);

  std::optional<Line> line(JobId job);
  void open_line(JobId job);
  void set_rivalled(JobId job, bool has_rival);
  void remove_line(JobId job);

 private:
  Database& database_;
};

}  // namespace hone::server
