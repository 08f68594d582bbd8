#include "server/store/chat_table.h"

namespace hone::server {
namespace {

const std::string& select_chats() {
  static const std::string kSql =
      "SELECT id, job, answers, lease_id, lease_holder, last_push FROM chats ";
  return kSql;
}

ChatRecord chat_in(const Rows& rows) {
  return {rows.bytes(0), rows.integer(1), rows.integer(2),
          rows.bytes(3), rows.bytes(4),   rows.integer(5)};
}

}  // namespace

void ChatTable::add(JobId job, const v1::Chat& chat, Seconds term) {
  database_.run(
      "INSERT INTO chats (id, job, start_time, end_time, answers, chat) "
      "VALUES (?, ?, now_micros(), now_micros() + ?, ?, ?)",
      chat.id(), job, to_micros(term), chat.generation().n(), chat);
}

void ChatTable::renew(const std::string& id, Seconds term) {
  database_.run("UPDATE chats SET end_time = now_micros() + ? WHERE id = ?", to_micros(term), id);
}

void ChatTable::remove(const std::string& id) {
  database_.run(
      "UPDATE chat_lines SET used_time = now_micros() WHERE job = (SELECT job FROM chats WHERE id "
      "= ?)",
      id);
  database_.run("DELETE FROM chats WHERE id = ?", id);
  database_.run("DELETE FROM chat_pushes WHERE chat = ?", id);
}

std::vector<std::string> ChatTable::lapsed() {
  return database_.query("SELECT id FROM chats WHERE end_time < now_micros()").all_text();
}

std::optional<ChatRecord> ChatTable::find(const std::string& id) {
  Rows rows = database_.query(select_chats() + "WHERE id = ?" + database_.for_update(), id);
  return rows.next() ? std::optional(chat_in(rows)) : std::nullopt;
}

std::vector<ChatRecord> ChatTable::of_job(JobId job) {
  std::vector<ChatRecord> all;
  Rows rows = database_.query(select_chats() + "WHERE job = ? ORDER BY start_time", job);
  while (rows.next()) all.push_back(chat_in(rows));
  return all;
}

std::optional<v1::Chat> ChatTable::give_out(const std::string& id, const std::string& lease_id,
                                            const std::string& lease_holder) {
  Rows rows = database_.query(
      "UPDATE chats SET (lease_id, lease_holder) = (?, ?) WHERE id = ? AND last_push = 0 RETURNING "
      "chat",
      lease_id, lease_holder, id);
  return rows.next() ? rows.message<v1::Chat>(0) : std::nullopt;
}

void ChatTable::add_push(const std::string& id, const v1::PushChatsRequest& push) {
  database_.run("UPDATE chats SET last_push = ? WHERE id = ?", push.number(), id);
  database_.run("INSERT INTO chat_pushes VALUES (?, ?, ?)", id, push.number(), push);
}

std::vector<v1::PushChatsRequest> ChatTable::pushes_after(const std::string& id,
                                                          std::int64_t number) {
  return database_
      .query("SELECT pieces FROM chat_pushes WHERE chat = ? AND number > ? ORDER BY number", id,
             number)
      .all<v1::PushChatsRequest>();
}

std::optional<ChatTable::Line> ChatTable::line(JobId job) {
  Rows rows = database_.query(
      "SELECT now_micros() - used_time, now_micros() - rival_time FROM chat_lines WHERE job = ?",
      job);
  if (!rows.next()) return std::nullopt;
  Line found{from_micros(rows.integer(0))};
  if (const auto micros = rows.optional_integer(1)) found.rivalled = from_micros(*micros);
  return found;
}

void ChatTable::open_line(JobId job) {
  database_.run("INSERT INTO chat_lines VALUES (?, now_micros(), NULL) ON CONFLICT DO NOTHING",
                job);
}

void ChatTable::set_rivalled(JobId job, bool has_rival) {
  database_.run(
      has_rival
          ? "UPDATE chat_lines SET rival_time = now_micros() WHERE job = ? AND rival_time IS NULL"
          : "UPDATE chat_lines SET rival_time = NULL WHERE job = ? AND rival_time IS NOT NULL",
      job);
}

void ChatTable::remove_line(JobId job) {
  database_.run("DELETE FROM chat_lines WHERE job = ?", job);
}

}  // namespace hone::server
