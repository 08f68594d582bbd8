#include "worker/export/gguf_file.h"

#include "common/base/progress.h"
#include "worker/export/merged_weights.h"

namespace hone::exports {
namespace {

using at::Tensor;
using Type = GgufFile::Type;

constexpr std::int64_t kAlignment = 32;
// A tensor is converted in so many values at a time.
constexpr std::int64_t kValuesAtOnce = 1 << 20;

enum ValueType : std::uint32_t {
  kUint32 = 4,
  kInt32 = 5,
  kFloat32 = 6,
  kBool = 7,
  kString = 8,
  kArray = 9
};

template <class Number>
void put(std::string& to, Number number) {
  to += bytes_of(std::span(&number, 1));
}

void put(std::string& to, const std::string& text) {
  put<std::uint64_t>(to, text.size());
  to += text;
}

template <class Item>
void put_list(std::string& to, ValueType type, const std::vector<Item>& items) {
  put(to, type);
  put<std::uint64_t>(to, items.size());
  for (const Item& item : items) put(to, item);
}

std::int64_t aligned(std::int64_t size) {
  return (size + kAlignment - 1) / kAlignment * kAlignment;
}

std::int64_t size_of(std::int64_t values, Type type) {
  return values / block_of(type).values * block_of(type).bytes;
}

}  // namespace

void GgufFile::open_setting(const std::string& key, std::uint32_t type) {
  ++setting_count_;
  put(settings_, key);
  put(settings_, type);
}

void GgufFile::set_count(const std::string& key, std::int64_t value) {
  open_setting(key, kUint32);
  put(settings_, static_cast<std::uint32_t>(value));
}

void GgufFile::set_number(const std::string& key, double value) {
  open_setting(key, kFloat32);
  put(settings_, static_cast<float>(value));
}

void GgufFile::set_switch(const std::string& key, bool value) {
  open_setting(key, kBool);
  put(settings_, value);
}

void GgufFile::set_text(const std::string& key, const std::string& value) {
  open_setting(key, kString);
  put(settings_, value);
}

void GgufFile::set_list(const std::string& key, const std::vector<std::string>& values) {
  open_setting(key, kArray);
  put_list(settings_, kString, values);
}

void GgufFile::set_list(const std::string& key, const std::vector<float>& values) {
  open_setting(key, kArray);
  put_list(settings_, kFloat32, values);
}

void GgufFile::set_list(const std::string& key, const std::vector<std::int32_t>& values) {
  open_setting(key, kArray);
  put_list(settings_, kInt32, values);
}

void GgufFile::add_tensor(std::string name, std::vector<std::int64_t> shape, Type type,
                          std::function<Tensor()> values) {
  tensors_.push_back({std::move(name), std::move(shape), type, std::move(values)});
}

void GgufFile::write(const fs::path& path) const {
  std::string header = "GGUF";
  put<std::uint32_t>(header, 3);
  put<std::uint64_t>(header, tensors_.size());
  put(header, setting_count_);
  header += settings_;
  for (std::uint64_t offset = 0; const Entry& tensor : tensors_) {
    put(header, tensor.name);
    put(header, static_cast<std::uint32_t>(tensor.shape.size()));
    for (auto extent = tensor.shape.rbegin(); extent != tensor.shape.rend(); ++extent)
      put(header, *extent);
    put(header, tensor.type);
    put(header, std::exchange(offset, offset + aligned(size_of(c10::multiply_integers(tensor.shape),
                                                               tensor.type))));
  }

  const File file = File::for_writing(path);
  const auto fill_up = [&] { file.append(std::string(aligned(file.size()) - file.size(), '\0')); };
  file.truncate();
  file.append(header);
  fill_up();
  for (const auto& [name, shape, type, values] : tensors_) {
    for (const Tensor& piece : values().reshape(-1).split(kValuesAtOnce)) {
      file.append(models::bytes_in(encode(piece, type, name)));
      note_progress();
    }
    fill_up();
  }
}

}  // namespace hone::exports
