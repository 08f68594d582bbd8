#include "common/tensor_files.h"

#include <sys/stat.h>

#include <set>

#include "common/json.h"
#include "common/torch_file.h"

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

std::string pickled_name(const std::string& stem) {
  return stem == "model" ? "pytorch_model.bin" : stem + ".bin";
}

std::vector<std::string> shard_names(const fs::path& folder, const std::string& stem) {
  for (const std::string& name : {stem + ".safetensors", pickled_name(stem)}) {
    if (fs::exists(folder / (name + ".index.json"))) return listed_in(folder, name + ".index.json");
    if (fs::exists(folder / name)) return {name};
  }
  return {stem + ".safetensors"};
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
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) fail_with_errno("cannot examine " + path.string());
  identity_ += fmt::format("{} {} {} {}.{} ", status.st_dev, status.st_ino, status.st_size,
                           status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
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
