#include "server/store/common_schema.h"

#include <fmt/format.h>

namespace hone::server {

std::string lasting_tables(const SqlTypes& types) {
  return fmt::format(R"(
    CREATE INDEX jobs_in_line ON jobs (state, needs, owner, priority DESC, id, shared_priority)
      WHERE lease_id IS NULL AND state < 3;
    CREATE INDEX jobs_at_work ON jobs (state, owner, ranks) WHERE lease_id IS NOT NULL;
    CREATE INDEX jobs_by_name ON jobs (run_name, id) WHERE run_name IS NOT NULL;
    CREATE INDEX chat_jobs ON jobs (id) WHERE kind = 5;
    CREATE INDEX files_by_owner ON files (owner, id);
    CREATE INDEX files_by_upload ON files (upload) WHERE upload != 0;
    CREATE INDEX files_by_end ON files (expire_time) WHERE expire_time IS NOT NULL;

    CREATE TABLE settings (name {text} PRIMARY KEY, value {text} NOT NULL);
    CREATE TABLE gpu_workers (name {text} PRIMARY KEY);
    CREATE TABLE readers (reader {text} NOT NULL, job BIGINT NOT NULL, PRIMARY KEY (reader, job));
    CREATE INDEX readers_by_job ON readers (job);
    CREATE TABLE users (
      name {text} PRIMARY KEY,
      max_devices BIGINT,
      last_attempt BIGINT NOT NULL DEFAULT 0,
      last_preparation BIGINT NOT NULL DEFAULT 0);
    CREATE TABLE device_time (
      owner {text} NOT NULL,
      day BIGINT NOT NULL,
      micros BIGINT NOT NULL,
      PRIMARY KEY (owner, day));

    CREATE TABLE objects (
      sha256 {text} PRIMARY KEY,
      name {text} NOT NULL,
      size BIGINT NOT NULL,
      is_damaged BIGINT NOT NULL);
    CREATE TABLE loose_objects (name {text} PRIMARY KEY, due_time BIGINT NOT NULL);
    CREATE INDEX loose_by_time ON loose_objects (due_time);
    CREATE TABLE uploads (
      owner {text} NOT NULL,
      lease_id {text} NOT NULL,
      sha256 {text} NOT NULL,
      size BIGINT NOT NULL,
      name {text} NOT NULL UNIQUE,
      multipart_id {text} NOT NULL,
      time BIGINT NOT NULL,
      tail_end BIGINT NOT NULL,
      tail {bytes} NOT NULL,
      PRIMARY KEY (owner, lease_id, sha256));
  )",
                     fmt::arg("text", types.text), fmt::arg("bytes", types.bytes));
}

std::string passing_tables(const SqlTypes& types) {
  return fmt::format(R"(
    CREATE {passing} TABLE offers (
      claim_id {text} PRIMARY KEY,
      job BIGINT NOT NULL,
      attempt BIGINT NOT NULL,
      pool {text} NOT NULL,
      worker {text} NOT NULL,
      time BIGINT NOT NULL,
      assignment {bytes} NOT NULL);
    CREATE INDEX offers_by_job ON offers (job);
    CREATE {passing} TABLE scorers (
      job BIGINT PRIMARY KEY,
      attachment {text} NOT NULL,
      end_time BIGINT NOT NULL,
      rollouts_id {text} NOT NULL DEFAULT '',
      ticket {text} NOT NULL DEFAULT '',
      taken_time BIGINT,
      scores {bytes},
      rollouts {bytes});

    CREATE {unlogged} TABLE chat_lines (
      job BIGINT PRIMARY KEY,
      used_time BIGINT NOT NULL,
      rival_time BIGINT);
    CREATE {unlogged} TABLE chats (
      id {text} PRIMARY KEY,
      job BIGINT NOT NULL,
      start_time BIGINT NOT NULL,
      end_time BIGINT NOT NULL,
      answers BIGINT NOT NULL,
      lease_id {text} NOT NULL DEFAULT '',
      lease_holder {text} NOT NULL DEFAULT '',
      last_push BIGINT NOT NULL DEFAULT 0,
      chat {bytes} NOT NULL);
    CREATE INDEX chats_by_job ON chats (job, start_time);
    CREATE {unlogged} TABLE chat_pushes (
      chat {text} NOT NULL,
      number BIGINT NOT NULL,
      pieces {bytes} NOT NULL,
      PRIMARY KEY (chat, number));
  )",
                     fmt::arg("text", types.text), fmt::arg("bytes", types.bytes),
                     fmt::arg("passing", types.passing), fmt::arg("unlogged", types.unlogged));
}

}  // namespace hone::server
