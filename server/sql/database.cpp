#include "server/sql/database.h"

namespace hone::server {

std::optional<std::int64_t> Rows::optional_integer(int column) const {
  const Value cell = value(column);
  const auto* number = std::get_if<std::int64_t>(&cell);
  return number ? std::optional(*number) : std::nullopt;
}

std::string Rows::bytes(int column) const {
  Value cell = value(column);
  if (auto* text = std::get_if<std::string>(&cell)) return std::move(*text);
  if (auto* blob = std::get_if<Bytes>(&cell)) return std::move(blob->data);
  const auto* number = std::get_if<std::int64_t>(&cell);
  return number ? std::to_string(*number) : "";
}

std::vector<std::string> Rows::all_text() {
  std::vector<std::string> texts;
  while (next()) texts.push_back(bytes(0));
  return texts;
}

std::vector<std::int64_t> Rows::all_integers() {
  std::vector<std::int64_t> integers;
  while (next()) integers.push_back(integer(0));
  return integers;
}

std::string Database::for_update(bool skips_locked) const {
  if (!writes_beside_others()) return "";
  return skips_locked ? " FOR UPDATE SKIP LOCKED" : " FOR UPDATE";
}

}  // namespace hone::server
