#include "common/formats/torch_file.h"

#include <algorithm>
#include <cstring>

#include "common/base/error.h"
#include "common/base/zip.h"
#include "common/formats/pickle.h"

namespace hone {
namespace {

using Value = Pickle::Value;
using Kind = Value::Kind;
// The bytes of each storage, by its key.
using Storages = std::map<std::string, std::string_view, std::less<>>;

constexpr std::size_t kMostDimensions = 8;
constexpr std::size_t kLongestTensorName = 1000;

// A tensor as the pickle describes it: a view of a storage.
struct Description {
  TensorHeader header;
  std::string_view storage;
  std::int64_t offset;
  std::vector<std::int64_t> strides;
};

std::int64_t count_of(const Value& value) {
  if (value.as(Kind::kInteger).integer < 0)
    refuse("a tensor has a negative size, stride or offset");
  return value.integer;
}

std::vector<std::int64_t> counts_of(const Value& tuple) {
  if (tuple.as(Kind::kSequence).items.size() > kMostDimensions)
    refuse("a tensor has more than {} dimensions", kMostDimensions);
  std::vector<std::int64_t> counts;
  std::ranges::transform(tuple.items, std::back_inserter(counts),
                         [](const Value* item) { return count_of(*item); });
  return counts;
}

std::string dtype_of(const Value& storage_class) {
  static const std::map<std::string_view, std::string> kTypes = {
      {"torch.FloatStorage", "F32"},     {"torch.HalfStorage", "F16"},
      {"torch.BFloat16Storage", "BF16"}, {"torch.DoubleStorage", "F64"},
      {"torch.LongStorage", "I64"},      {"torch.IntStorage", "I32"},
      {"torch.ShortStorage", "I16"},     {"torch.CharStorage", "I8"},
      {"torch.ByteStorage", "U8"},       {"torch.BoolStorage", "BOOL"}};
  const auto found = kTypes.find(storage_class.as(Kind::kName).text);
  if (found == kTypes.end()) refuse("Hone does not read a {}", storage_class.text);
  return found->second;
}

Description describe_tensor(std::string_view name, const Value& value) {
  if (name.size() > kLongestTensorName)
    refuse("a tensor's name has more than {} bytes", kLongestTensorName);
  const bool is_wrapped = value.kind == Kind::kCall && value.text.ends_with("._rebuild_parameter");
  const Value& call = is_wrapped ? value.at(0) : value;
  if (call.kind != Kind::kCall ||
      !(call.text.ends_with("._rebuild_tensor_v2") || call.text.ends_with("._rebuild_tensor"))) {
    refuse("{} is not a plain tensor", name);
  }
  // ("storage", its class, its key, its device, its length)
  const Value& storage = call.at(0).as(Kind::kReference).at(0);
  Description tensor{
      TensorHeader{std::string(name), dtype_of(storage.at(1)), counts_of(call.at(2))},
      storage.at(2).as(Kind::kText).text, count_of(call.at(1)), counts_of(call.at(3))};
  if (tensor.strides.size() != tensor.header.shape.size())
    refuse("{} has an impossible shape", name);
  return tensor;
}

std::vector<Description> describe_tensors(const Pickle& pickle) {
  const Value& dictionary = pickle.root().as(Kind::kDictionary);
  std::vector<Description> tensors;
  for (std::size_t key = 0; key < dictionary.items.size(); key += 2) {
    tensors.push_back(
        describe_tensor(dictionary.at(key).as(Kind::kText).text, dictionary.at(key + 1)));
  }
  return tensors;
}

std::int64_t size_of_one(const std::string& dtype) {
  return TensorHeader{"", dtype, {}}.size_bytes();
}

StoredTensor locate(const Description& tensor, std::string_view storage) {
  const auto& [name, dtype, shape] = tensor.header;
  if (tensor.header.size_bytes() == 0) return {tensor.header};
  const std::int64_t size = size_of_one(dtype);
  std::int64_t end = tensor.offset;
  bool overflows = false;
  bool is_in_order = true;
  std::int64_t dense_stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; dense_stride *= shape[axis]) {
    std::int64_t reach = 0;
    overflows |= __builtin_mul_overflow(shape[axis] - 1, tensor.strides[axis], &reach) ||
                 __builtin_add_overflow(end, reach, &end);
    is_in_order &= shape[axis] == 1 || tensor.strides[axis] == dense_stride;
  }
  if (overflows || end >= std::ssize(storage) / size) refuse("it is cut short inside {}", name);
  return {tensor.header, storage.substr(tensor.offset * size, (end + 1 - tensor.offset) * size),
          is_in_order ? std::vector<std::int64_t>() : tensor.strides};
}

StoredTensors locate_all(const std::vector<Description>& tensors, const Storages& storages) {
  StoredTensors stored;
  for (const Description& tensor : tensors) {
    const auto storage = storages.find(tensor.storage);
    if (storage == storages.end()) refuse("it lacks the values of {}", tensor.header.name);
    stored[tensor.header.name] = locate(tensor, storage->second);
  }
  return stored;
}

// By their names within the archive's one folder. torch compresses none, so they are read in place.
Storages entries_of(const fs::path& path, std::string_view bytes) {
  Storages entries;
  for (const auto& [name, content] : zip_entries(path, bytes))
    entries.emplace(name.substr(name.find('/') + 1), content);
  return entries;
}

StoredTensors read_archive(const fs::path& path, std::string_view bytes) {
  Storages entries = entries_of(path, bytes);
  if (!entries.contains("data.pkl")) refuse("its zip archive has no data.pkl");
  if (entries["byteorder"] == "big") refuse("it was saved on a big-endian machine");
  Storages storages;
  for (const auto& [name, content] : entries) {
    if (name.starts_with("data/")) storages[name.substr(name.find('/') + 1)] = content;
  }
  const Pickle pickle(entries["data.pkl"]);
  return locate_all(describe_tensors(pickle), storages);
}

// After a magic number, a version and a note on the machine come the dictionary, the keys of its
// storages, and each of those as its length and its values.
StoredTensors read_pickles(std::string_view bytes) {
  for (int skipped = 0; skipped < 3; ++skipped) const Pickle preamble(bytes);
  const Pickle pickle(bytes);
  const std::vector<Description> tensors = describe_tensors(pickle);
  std::map<std::string_view, std::int64_t> sizes;
  for (const Description& tensor : tensors)
    sizes[tensor.storage] = size_of_one(tensor.header.dtype);

  const Pickle keys(bytes);
  Storages storages;
  for (const Value* key : keys.root().as(Kind::kSequence).items) {
    const auto size = sizes.find(key->as(Kind::kText).text);
    if (size == sizes.end()) refuse("it has values that belong to no tensor");
    std::uint64_t length = 0;
    if (bytes.size() < sizeof length) refuse("it is cut short");
    std::memcpy(&length, bytes.data(), sizeof length);
    bytes.remove_prefix(sizeof length);
    if (length > bytes.size() / size->second) refuse("it is cut short");
    storages.emplace(key->text, bytes.substr(0, length * size->second));
    bytes.remove_prefix(length * size->second);
  }
  return locate_all(tensors, storages);
}

}  // namespace

StoredTensors read_torch_file(const fs::path& path, std::string_view bytes) {
  return bytes.starts_with("PK\3\4") ? read_archive(path, bytes) : read_pickles(bytes);
}

}  // namespace hone
