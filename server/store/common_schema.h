// The tables and indexes that both engines define alike.
#pragma once

#include <string>

namespace hone::server {

// An engine's words for these.
struct SqlTypes {
  const char* text;
  const char* bytes;
  // Before TABLE: for one that may be lost when the servers stop, and when the database crashes.
  const char* passing;
  const char* unlogged;
};

inline constexpr SqlTypes kSqliteTypes{"TEXT", "BLOB", "TEMP", "TEMP"};
inline constexpr SqlTypes kPostgresTypes{R"(TEXT COLLATE "C")", "BYTEA", "", "UNLOGGED"};

std::string lasting_tables(const SqlTypes& types);
// Those that Store::note writes.
std::string passing_tables(const SqlTypes& types);

}  // namespace hone::server
