#include "tests/standin/memory.h"

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "common/base/text.h"
#include "tests/standin/machine.h"

namespace hone::standin {
namespace {

constexpr std::int64_t kArenaBytes = std::int64_t{256} << 30;
// As CUDA's caching allocator rounds.
constexpr std::int64_t kGranule = 512;
constexpr const char* kFractionKey = "per_process_memory_fraction";

std::int64_t rounded(std::int64_t size) { return (size + kGranule - 1) / kGranule * kGranule; }

class Arena final : public c10::DeviceAllocator {
 public:
  // Never destroyed, as tensors may outlive any static object.
  static Arena& get() {
    static auto& one = *new Arena();
    return one;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    const auto lock = lock_machine();
    const c10::Stream stream = current_stream();
    if (bytes == 0) return {nullptr, stream.device()};
    const auto size = static_cast<std::int64_t>(bytes);
    c10::CachingAllocator::Stat& held = held_[stream.device_index()];
    const auto [free, total] = getMemoryInfo(stream.device_index());
    // A granule is left between blocks, so that running past one's end does not lead into another.
    const std::int64_t taken = rounded(size) + kGranule;
    const auto gap =
        std::ranges::find_if(gaps_, [&](const auto& entry) { return entry.second >= taken; });
    TORCH_CHECK_WITH(OutOfMemoryError,
                     std::cmp_less_equal(rounded(size), free) &&
                         held.current + rounded(size) <= fraction * total && gap != gaps_.end(),
                     "CUDA out of memory. Tried to allocate ", size, " bytes");
    const auto [begin, room] = *gap;
    gaps_.erase(gap);
    if (room > taken) gaps_[begin + taken] = room - taken;
    held.increase(rounded(size));
    blocks_[begin] = {begin, size, stream.device_index(), key_of(stream), {}};
    std::memset(reachable(begin), 0xff, size);
    return {begin, begin, &release, stream.device()};
  }

  Block* find(const char* bytes) {
    const auto after = blocks_.upper_bound(bytes);
    return after == blocks_.begin() ? nullptr : &std::prev(after)->second;
  }
  char* reachable(const char* bytes) const { return open_ + (bytes - hidden_); }

  // STANDIN_TAKEN_BYTES stands for what other programs hold.
  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex card) override {
    static const std::int64_t kTaken = std::stoll(environment("STANDIN_TAKEN_BYTES").value_or("0"));
    const std::int64_t total = kCards.at(card).gibibytes << 30;
    return {std::max<std::int64_t>(total - kTaken - held_[card].current, 0), total};
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex card) override {
    const auto lock = lock_machine();
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = held_[card];
    return stats;
  }
  void resetPeakStats(c10::DeviceIndex card) override { held_[card].reset_peak(); }
  void resetAccumulatedStats(c10::DeviceIndex card) override { held_[card].reset_accumulated(); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {
    TORCH_CHECK(false, "the stand-in device has no record_stream");
  }
  void copy_data(void* /*to*/, const void* /*from*/, std::size_t /*size*/) const override {
    TORCH_CHECK(false, "the stand-in device has no copy-on-write");
  }

  double fraction = 1;

 private:
  Arena() {
    const int file = ::memfd_create("standin", MFD_CLOEXEC);
    TORCH_CHECK(file >= 0 && ::ftruncate(file, kArenaBytes) == 0,
                "no file for the device's memory");
    const auto map = [&](int protection) {
      void* place = ::mmap(nullptr, kArenaBytes, protection, MAP_SHARED | MAP_NORESERVE, file, 0);
      TORCH_CHECK(place != MAP_FAILED, "the device's memory cannot be mapped");
      return static_cast<char*>(place);
    };
    hidden_ = map(PROT_NONE);
    open_ = map(PROT_READ | PROT_WRITE);
    gaps_[hidden_] = kArenaBytes;
  }

  static void release(void* data) {
    const auto lock = lock_machine();
    Arena& arena = get();
    auto* begin = static_cast<char*>(data);
    const Block block = arena.blocks_.extract(begin).mapped();
    if (!follows(block.stream, block.last_use)) {
      std::fputs("stand-in: memory was freed while another stream may still use it\n", stderr);
      std::abort();
    }
    arena.held_[block.card].decrease(rounded(block.size));
    auto gap = arena.gaps_.emplace(begin, rounded(block.size) + kGranule).first;
    if (gap != arena.gaps_.begin() && std::prev(gap)->first + std::prev(gap)->second == begin)
      --gap;
    for (auto next = std::next(gap);
         next != arena.gaps_.end() && gap->first + gap->second == next->first;
         next = arena.gaps_.erase(next))
      gap->second += next->second;
  }

  char* hidden_;
  char* open_;
  std::map<char*, std::int64_t> gaps_;
  std::map<const char*, Block> blocks_;
  std::array<c10::CachingAllocator::Stat, kCards.size()> held_{};
};

class PinnedMemory final : public at::HostAllocator {
 public:
  static PinnedMemory& get() {
    static auto& one = *new PinnedMemory();
    return one;
  }

  c10::DataPtr allocate(std::size_t size) override {
    const auto lock = lock_machine();
    auto* data = static_cast<char*>(c10::alloc_cpu(size + 1));
    ends_[data] = data + size + 1;
    return {data, data, &release, at::kCPU};
  }
  bool holds(const char* bytes) const {
    const auto lock = lock_machine();
    const auto after = ends_.upper_bound(bytes);
    return after != ends_.begin() && bytes < std::prev(after)->second;
  }

  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }
  bool record_event(void* /*data*/, void* /*context*/, c10::Stream /*stream*/) override {
    return true;
  }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

 private:
  static void release(void* data) {
    const auto lock = lock_machine();
    get().ends_.erase(static_cast<char*>(data));
    c10::free_cpu(data);
  }

  std::map<const char*, const char*> ends_;
};

[[gnu::constructor]] void register_allocators() {
  c10::SetAllocator(c10::kCUDA, &Arena::get());
  at::setHostAllocator(c10::kCUDA, &PinnedMemory::get());
  c10::CachingAllocator::AcceleratorAllocatorConfig::registerDeviceConfigParserHook(
      [](const std::string& settings) {
        if (const std::size_t key = settings.rfind(kFractionKey); key != std::string::npos)
          Arena::get().fraction = std::stod(settings.substr(settings.find(':', key) + 1));
      },
      {kFractionKey});
}

}  // namespace

c10::Allocator* device_allocator() { return &Arena::get(); }

const Block& use_block(const void* bytes, std::int64_t size, c10::DeviceIndex card, Ticket work) {
  const auto* first = static_cast<const char*>(bytes);
  Block* block = Arena::get().find(first);
  TORCH_CHECK(block && first + size <= block->begin + block->size,
              "an illegal memory access: the address is the host's, freed, or past a tensor's end");
  TORCH_CHECK(block->card == card, "an illegal memory access: the address is another card's");
  TORCH_CHECK(follows(work.stream, block->last_use),
              "a stream uses memory without having waited for another stream that does");
  block->last_use = work;
  return *block;
}

char* reachable(const void* bytes) {
  return Arena::get().reachable(static_cast<const char*>(bytes));
}

at::Tensor reachable(const at::Tensor& tensor, Ticket work) {
  const at::TensorOptions options(tensor.scalar_type());
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
  const auto* first = static_cast<const char*>(tensor.storage().data()) +
                      tensor.storage_offset() * tensor.itemsize();
  const auto span =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  use_block(first, static_cast<std::int64_t>(span), tensor.device().index(), work);
  return at::from_blob(reachable(first), tensor.sizes(), tensor.strides(), options);
}

bool is_pinned(const void* bytes) {
  return PinnedMemory::get().holds(static_cast<const char*>(bytes));
}

}  // namespace hone::standin

namespace at {

// LibTorch looks for a class of this name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs /*none*/) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex /*card*/) const override { return true; }
  DeviceIndex deviceCount() const override { return hone::standin::kCards.size(); }
  bool isPinnedPtr(const void* bytes) const override { return hone::standin::is_pinned(bytes); }
  Allocator* getPinnedMemoryAllocator() const override { return getHostAllocator(kCUDA); }
};
REGISTER_CUDA_HOOKS(CUDAHooks)  // NOLINT(bugprone-throwing-static-initialization)

}  // namespace at
