#include "common/formats/safetensors.h"

#include <bit>
#include <cstring>

#include "common/base/json.h"
#include "common/base/progress.h"

namespace hone {
namespace {

static_assert(std::endian::native == std::endian::little);

std::int64_t element_size(const std::string& dtype) {
  static const std::map<std::string, int> kSizes = {
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1},
      {"I16", 2},  {"U16", 2}, {"F16", 2}, {"BF16", 2},    {"I32", 4},
      {"U32", 4},  {"F32", 4}, {"I64", 8}, {"U64", 8},     {"F64", 8}};
  const auto found = kSizes.find(dtype);
  if (found == kSizes.end()) refuse("unknown dtype '{}'", dtype);
  return found->second;
}

StoredTensor parse_entry(const std::string& name, const nlohmann::json& entry,
                         std::string_view data) {
  StoredTensor tensor{{name, entry.at("dtype"), entry.at("shape")}};
  const auto [begin, end] = entry.at("data_offsets").get<std::array<std::uint64_t, 2>>();
  if (end > data.size()) {
    refuse("it is cut short: {} ends at byte {} of its data, which has {}", name, end, data.size());
  }
  if (begin > end || end - begin != static_cast<std::uint64_t>(tensor.size_bytes())) {
    refuse("the offsets of {} do not fit its shape", name);
  }
  tensor.bytes = data.substr(begin, end - begin);
  return tensor;
}

void write_shard(const fs::path& path, const std::vector<TensorHeader>& headers,
                 const std::vector<std::size_t>& members,
                 const std::function<std::string_view(std::size_t)>& bytes_at) {
  nlohmann::json table = {{"__metadata__", {{"format", "pt"}}}};
  std::int64_t end = 0;
  for (const std::size_t index : members) {
    const TensorHeader& header = headers[index];
    const std::int64_t begin = std::exchange(end, end + header.size_bytes());
    table[header.name] = {
        {"dtype", header.dtype}, {"shape", header.shape}, {"data_offsets", {begin, end}}};
  }
  std::string text = table.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const std::uint64_t length = text.size();

  const File file = File::for_writing(path);
  file.truncate();
  file.append(bytes_of(std::span(&length, 1)));
  file.append(text);
  for (const std::size_t index : members) {
    file.append(bytes_at(index));
    note_progress();
  }
}

}  // namespace

std::int64_t TensorHeader::size_bytes() const {
  std::int64_t size = element_size(dtype);
  for (const std::int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(size, extent, &size)) {
      refuse("{} has an impossible shape", name);
    }
  }
  return size;
}

void TensorHeader::check_shape(std::span<const std::int64_t> wanted) const {
  if (std::ranges::equal(shape, wanted)) return;
  refuse("{} has the shape [{}], but the config implies [{}]", name, fmt::join(shape, ", "),
         fmt::join(wanted, ", "));
}

void TensorHeader::check_is_floating_point() const {
  if (dtype != "F32" && dtype != "BF16" && dtype != "F16" && dtype != "F64")
    refuse("{} is {}; Hone reads only floating-point weights", name, dtype);
}

StoredTensors read_safetensors(std::string_view bytes) try {
  std::uint64_t length = 0;
  if (bytes.size() < sizeof length) refuse("it is cut short: it has {} bytes", bytes.size());
  std::memcpy(&length, bytes.data(), sizeof length);
  bytes.remove_prefix(sizeof length);
  if (length > bytes.size()) refuse("it is cut short inside its header, or is not safetensors");

  StoredTensors tensors;
  const auto table = parse_object<nlohmann::json>(bytes.substr(0, length), "its header");
  for (const auto& [name, entry] : table.items()) {
    if (name != "__metadata__") tensors[name] = parse_entry(name, entry, bytes.substr(length));
  }
  return tensors;
} catch (const Json::exception& error) {
  refuse("its header is broken: {}", describe(error));
}

void write_tensors(const fs::path& folder, const std::string& stem,
                   const std::vector<TensorHeader>& headers, std::int64_t max_shard_bytes,
                   const std::function<std::string_view(std::size_t)>& bytes_at,
                   const Writers& writers) {
  struct Shard {
    int rank;
    std::int64_t bytes = 0;
    std::vector<std::size_t> members;
  };
  std::vector<Shard> shards;
  std::int64_t total = 0;
  for (std::size_t index = 0; index < headers.size(); ++index) {
    const std::int64_t size = headers[index].size_bytes();
    const int rank = writers.ranks.empty() ? 0 : writers.ranks[index];
    const auto last = std::ranges::find(shards.rbegin(), shards.rend(), rank, &Shard::rank);
    const bool fits =
        last != shards.rend() && (last->bytes == 0 || size <= max_shard_bytes - last->bytes);
    Shard& shard = fits ? *last : shards.emplace_back(rank);
    shard.members.push_back(index);
    shard.bytes += size;
    total += size;
  }
  if (shards.empty()) shards.emplace_back(0);

  Json index = {{"metadata", {{"total_size", total}}}};
  for (std::size_t number = 1; const Shard& shard : shards) {
    const std::string name = shards.size() == 1 ? stem + ".safetensors"
                                                : fmt::format("{}-{:05}-of-{:05}.safetensors", stem,
                                                              number++, shards.size());
    if (shard.rank == writers.own_rank)
      write_shard(folder / name, headers, shard.members, bytes_at);
    for (const std::size_t member : shard.members) index["weight_map"][headers[member].name] = name;
  }
  if (shards.size() > 1 && writers.own_rank == 0)
    write_json(folder / (stem + ".safetensors.index.json"), index);
}

}  // namespace hone
