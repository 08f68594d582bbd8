// The files and data sets that rows come from, as `datasets` and TRL name them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/json.h"

namespace hone::spec {

// Some rows of one split, such as `train[10:50%]`.
struct Slice {
  struct Bound {
    // Below 0, it counts from the end.
    std::int64_t value;
    bool is_percentage;
  };

  // Empty for the one that its use suggests.
  std::string split;
  std::optional<Bound> from;
  std::optional<Bound> to;

  // Whether `range_in` depends on the number of rows, other than by stopping at their end.
  bool needs_count() const;
  // The first row and the one after the last, from 0.
  std::pair<std::int64_t, std::int64_t> range_in(std::int64_t rows) const;
};

// From text such as `train[:5%]+test`. `key` opens the messages.
std::vector<Slice> parse_slices(const std::string& text, const std::string& key);

struct Source {
  // The first part of the paths of its uploads.
  std::string key;
  // Files and folders, one a line; or else a data set's folder or Hub id.
  std::string path;
  bool is_files = false;
  // At least one. Their rows follow each other.
  std::vector<Slice> slices = {{}};
  // The only fields that are read; empty for all.
  std::vector<std::string> columns;
  // Its share of a mixture. A fraction never repeats a row, and a weight never leaves one out.
  std::optional<double> fraction;
  std::optional<double> weight;

  // The rest are for a data set. The last two take the place of what its card says.
  std::string revision = "main";
  std::string config;
  std::string data_dir;
  Json data_files;
};

// From an entry of `datasets` or of `validation_sets`, which may also be only a path.
Source parse_source(const Json& entry, const std::string& key);

// The names that TRL's `path` has for files of one format.
const std::vector<std::string>& builder_names();

}  // namespace hone::spec
