#include "common/formats/tensor_files.h"

#include <set>

#include "common/base/json.h"
#include "common/formats/torch_file.h"

namespace hone {
namespace {

std::vector<std::string> listed_in(const fs::path& folder, const std::string& index_name) {
  Fields index(read_json(folder / index_name), index_name);
  std::set<std::string> names;
  for (const auto& [tensor, file] :
       index.require<std::map<std::string, std::string>>("weight_map")) {
    names.insert(checked_relative(file));
  }
  if (names.empty()) refuse("{} lists no tensors", index_name);
  return {names.begin(), names.end()};
}

}  // namespace

std::vector<std::string> weight_entry_names(const fs::path& folder, const std::string& stem) {
  if (stem == "model") {
    Fields config(read_optional_json(folder / "config.json"), "config.json");
    if (const auto named = config.find<std::string>("transformers_weights"))
      return {checked_relative(*named)};
  }
  const std::string pickled = stem == "model" ? "pytorch_model.bin" : stem + ".bin";
  return {stem + ".safetensors", stem + ".safetensors.index.json", pickled,
          pickled + ".index.json"};
}

std::vector<std::string> shard_names(const fs::path& folder, const std::string& stem) {
  for (const std::string& name : weight_entry_names(folder, stem)) {
    if (!fs::exists(folder / name)) continue;
    return name.ends_with(".index.json") ? listed_in(folder, name) : std::vector{name};
  }
  return {weight_entry_names(folder, stem).front()};
}

TensorFiles::TensorFiles(const fs::path& folder, const std::string& stem) {
  const std::vector<std::string> names = shard_names(folder, stem);
  source_ = names.front();
  for (const std::string& name : names) {
    if (!fs::exists(folder / name)) {
      refuse("{} is missing; Hone reads weights from safetensors or from torch's .bin files", name);
    }
    try {
      add_file(folder / name);
    } catch (const Error& error) {
      fail(error.code(), "{}: {}", name, error.what());
    }
  }
}

void TensorFiles::add_file(const fs::path& path) {
  identity_ += file_identity(path);
  const std::string_view bytes = files_.emplace_back(path).bytes();
  if (bytes.starts_with("version https://git-lfs")) {
    refuse("it is a Git LFS pointer, not the weights; run `git lfs pull`");
  }
  tensors_.merge(path.extension() == ".bin" ? read_torch_file(path, bytes)
                                            : read_safetensors(bytes));
}

void TensorFiles::release() const {
  for (const MappedFile& file : files_) file.release();
}

}  // namespace hone
