// The container of GGUF, version 3.
#pragma once

#include <ATen/ATen.h>

#include <functional>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "worker/export/gguf_blocks.h"

namespace hone::exports {

class GgufFile {
 public:
  using Type = GgufType;

  void set_count(const std::string& key, std::int64_t value);
  void set_number(const std::string& key, double value);
  void set_switch(const std::string& key, bool value);
  void set_text(const std::string& key, const std::string& value);
  void set_list(const std::string& key, const std::vector<std::string>& values);
  void set_list(const std::string& key, const std::vector<float>& values);
  void set_list(const std::string& key, const std::vector<std::int32_t>& values);

  // `values` is called once, while the file is written.
  void add_tensor(std::string name, std::vector<std::int64_t> shape, Type type,
                  std::function<at::Tensor()> values);
  void write(const fs::path& path) const;

 private:
  struct Entry {
    std::string name;
    std::vector<std::int64_t> shape;
    Type type;
    std::function<at::Tensor()> values;
  };

  void open_setting(const std::string& key, std::uint32_t type);

  std::uint64_t setting_count_ = 0;
  std::string settings_;
  std::vector<Entry> tensors_;
};

}  // namespace hone::exports
