#include "tests/standin/streams.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <unistd.h>

#include <fstream>
#include <list>
#include <map>

#include "common/base/json.h"
#include "common/base/text.h"
#include "tests/standin/machine.h"

namespace hone::standin {
namespace {

constexpr std::int64_t kStreamsOfACard = 16;

// By stream, the number of the last work that is sure to be done.
using Horizon = std::map<std::int64_t, std::int64_t>;

void extend(Horizon& horizon, const Horizon& other) {
  for (const auto& [stream, number] : other) horizon[stream] = std::max(horizon[stream], number);
}

struct Timeline {
  std::int64_t last_number = 0;
  double milliseconds = 0;
  std::map<std::int64_t, Horizon> of_streams;
  Horizon of_host;
  std::map<std::string, std::int64_t> since_wait;
  std::list<std::pair<Ticket, std::function<void()>>> on_their_way;
};

// Never destroyed, as tensors may outlive any static object.
Timeline& timeline() {
  static auto& one = *new Timeline();
  return one;
}

thread_local c10::DeviceIndex current_card = 0;
thread_local std::array<c10::StreamId, kCards.size()> current_streams{};

// `busy` is the launches that the device still has once the wait is over.
void wait_until(const Horizon& horizon, const std::string& cause, std::int64_t busy) {
  ++counters().waits;
  if (static const auto file = environment("STANDIN_LOG"); file) {
    const Json line = {{"process", ::getpid()},
                       {"cause", cause},
                       {"still_queued", busy},
                       {"launches", counters().launches},
                       {"bytes", counters().bytes},
                       {"unaligned_products", counters().unaligned_products},
                       {"launched", timeline().since_wait}};
    std::ofstream(*file, std::ios::app) << line.dump() + "\n";
  }
  timeline().since_wait.clear();
  extend(timeline().of_host, horizon);
  auto& pending = timeline().on_their_way;
  for (auto next = pending.begin(); next != pending.end();) {
    if (next->first.number > timeline().of_host[next->first.stream]) {
      ++next;
      continue;
    }
    const std::function<void()> arrive = std::move(next->second);
    next = pending.erase(next);
    arrive();
  }
}

struct Event {
  Horizon horizon;
  double milliseconds;
  std::int64_t launches;
};

c10::Stream stream_on(c10::DeviceIndex card, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, card < 0 ? current_card : card}, id);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return kCards.size(); }
  c10::Device getDevice() const override { return {c10::kCUDA, current_card}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_card = device.index();
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < deviceCount(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return stream_on(device.index(), 0);
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> made = 0;
    return stream_on(device.index(), 1 + made++ % (kStreamsOfACard - 1));
  }
  c10::Stream getStream(c10::Device device) const override {
    return stream_on(device.index(),
                     current_streams[device.has_index() ? device.index() : current_card]);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_on(stream.device_index(),
                     std::exchange(current_streams[stream.device_index()], stream.id()));
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return reinterpret_cast<void*>(key_of(stream));  // NOLINT(performance-no-int-to-ptr)
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    const auto lock = lock_machine();
    wait_for(stream, "stream");
  }
  void synchronizeDevice(const c10::DeviceIndex /*card*/) const override {
    const auto lock = lock_machine();
    Horizon all;
    for (const auto& [stream, horizon] : timeline().of_streams) extend(all, horizon);
    wait_until(all, "device", 0);
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex /*card*/,
              const c10::EventFlag /*flag*/) const override {
    const auto lock = lock_machine();
    if (!*event) *event = new Event();
    *static_cast<Event*>(*event) = {timeline().of_streams[key_of(stream)], timeline().milliseconds,
                                    counters().launches};
  }
  void destroyEvent(void* event, const c10::DeviceIndex /*card*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    const auto lock = lock_machine();
    if (event) extend(timeline().of_streams[key_of(stream)], static_cast<Event*>(event)->horizon);
  }
  bool queryEvent(void* event) const override {
    const auto lock = lock_machine();
    return std::ranges::all_of(static_cast<Event*>(event)->horizon, [](const auto& last) {
      return last.second <= timeline().of_host[last.first];
    });
  }
  void synchronizeEvent(void* event) const override {
    const auto lock = lock_machine();
    const Event& recorded = *static_cast<Event*>(event);
    wait_until(recorded.horizon, "event", counters().launches - recorded.launches);
  }
  double elapsedTime(void* first, void* second, const c10::DeviceIndex /*card*/) const override {
    return static_cast<Event*>(second)->milliseconds - static_cast<Event*>(first)->milliseconds;
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);  // NOLINT(bugprone-throwing-static-initialization)

}  // namespace

Counters& counters() {
  static Counters all;
  return all;
}

c10::Stream current_stream() { return stream_on(current_card, current_streams[current_card]); }

std::int64_t key_of(c10::Stream stream) {
  return stream.device_index() * kStreamsOfACard + stream.id();
}

Ticket enqueue(c10::Stream stream) {
  const std::int64_t key = key_of(stream);
  return {key, timeline().of_streams[key][key] = ++timeline().last_number};
}

// As if a launch took 4 microseconds, and memory moved 2.8 TB a second.
void charge(const std::string& name, std::int64_t bytes, bool is_slow) {
  ++timeline().since_wait[name];
  ++counters().launches;
  counters().bytes += bytes;
  timeline().milliseconds += (is_slow ? 1 : 0.004) + bytes / 2.8e9;
}

bool follows(std::int64_t stream, Ticket work) {
  return work.number <=
         std::max(timeline().of_streams[stream][work.stream], timeline().of_host[work.stream]);
}

void wait_for(c10::Stream stream, const std::string& cause) {
  wait_until(timeline().of_streams[key_of(stream)], cause, 0);
}

void on_arrival(Ticket work, std::function<void()> arrive) {
  timeline().on_their_way.emplace_back(work, std::move(arrive));
}

}  // namespace hone::standin
