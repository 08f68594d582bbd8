#include "server/http/page/tar.h"

#include <tar.h>

#include <numeric>

namespace hone::server::http {
namespace {

constexpr std::int64_t kTarBlock = 512;

std::string tar_padding(std::int64_t size) {
  return std::string((kTarBlock - size % kTarBlock) % kTarBlock, '\0');
}

std::string ustar_block(const std::string& name, char type, std::int64_t size) {
  constexpr std::size_t kChecksumAt = 148;
  constexpr std::size_t kMagicAt = 257;
  std::string block = name.substr(0, 99);
  block.resize(100);
  block += fmt::format("0000644 0000000 0000000 {:011o} {:011o} {:8}{}",
                       size % (std::int64_t{1} << 33), timestamp_now().seconds(), "", type);
  block.resize(kTarBlock);
  block.replace(kMagicAt, TMAGLEN, TMAGIC, TMAGLEN).replace(kMagicAt + TMAGLEN, TVERSLEN, TVERSION);
  const unsigned sum = std::accumulate(block.begin(), block.end(), 0U,
                                       [](unsigned all, unsigned char byte) { return all + byte; });
  return block.replace(kChecksumAt, 7, fmt::format("{:06o}{}", sum, '\0'));
}

// An extended header, as POSIX's pax has it, lifts the limits on the name and the size.
std::string tar_header(const std::string& name, std::int64_t size) {
  std::string records;
  for (const std::string& record : {" path=" + name + "\n", fmt::format(" size={}\n", size)}) {
    // The length counts its own digits.
    std::size_t length = record.size();
    while (length != record.size() + std::to_string(length).size()) ++length;
    records += std::to_string(length) + record;
  }
  return ustar_block("pax", 'x', std::ssize(records)) + records + tar_padding(std::ssize(records)) +
         ustar_block(name, REGTYPE, size);
}

}  // namespace

Response tar_of(const std::string& folder, const Files& files,
                std::function<Chunks(const v1::File&)> open) {
  // What stands before each file, and after the last.
  std::vector<std::string> gaps(1);
  for (const v1::File& file : files) {
    gaps.back() += tar_header(folder + "/" + file.path(), file.size_bytes());
    gaps.push_back(tar_padding(file.size_bytes()));
  }
  gaps.back().append(2 * kTarBlock, '\0');
  std::int64_t size = total_bytes(files);
  for (const std::string& gap : gaps) size += std::ssize(gap);

  const Chunks next = [gaps, files, open = std::move(open), at = 0,
                       content = Chunks()]() mutable -> std::optional<std::string> {
    if (auto bytes = content ? content() : std::nullopt) return bytes;
    if (at > files.size()) return std::nullopt;
    content = at < files.size() ? open(files[at]) : nullptr;
    return gaps[at++];
  };
  return {"application/x-tar", next, size};
}

}  // namespace hone::server::http
