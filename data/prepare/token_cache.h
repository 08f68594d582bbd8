#pragma once

#include <optional>
#include <string>

#include "data/prepare/report.h"
#include "hone/internal/task.pb.h"

namespace hone::data {

// Of the task's rows and its keys about them. `model` stands for what the encoder takes from the
// model.
std::string hash_of_source(const internal::Task& task, const std::string& model);

// The tokens and the report of earlier preparations, by all that decides them. Processes may share
// it. A cache that cannot be used is no more than a miss.
class TokenCache {
 public:
  // `source` is that hash, with anything else that the tokens depend on. The task must outlive the
  // cache.
  TokenCache(const internal::Task& task, const std::string& source);

  // Puts the tokens in the task's output folder.
  std::optional<DataReport> fetch() const;
  void store(const DataReport& report) const;

 private:
  const internal::Task& task_;
  // Empty if there is no cache.
  fs::path entry_;
};

// Where `hone check` and `hone run` keep this user's tokens.
std::string default_token_cache();

}  // namespace hone::data
