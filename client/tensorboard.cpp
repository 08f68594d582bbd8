#include "client/tensorboard.h"

#include <bit>
#include <map>

#include "client/client.h"
#include "client/figures.h"

namespace hone::client {
namespace {

// CRC-32C, rotated and offset as TensorFlow's record format has it.
std::string checksum(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0x82f63b78 : 0);
  }
  const std::uint32_t masked = std::rotr(~crc, 15) + 0xa282ead8;
  return std::string(bytes_of(std::span(&masked, 1)));
}

// `eval_loss` becomes `eval/loss`, and `loss` `train/loss`.
std::string tag_of(const v1::Event& event, std::string name) {
  return event.has_metrics() ? "train/" + name : name.replace(name.find('_'), 1, "/");
}

}  // namespace

EventFile::EventFile(const fs::path& folder, const v1::Job& job)
    : file_(File::for_writing(folder / fmt::format("events.out.tfevents.{:.3f}.hone-job-{}",
                                                   seconds_of(job.create_time()),
                                                   short_name(job.name())))) {
  file_.truncate();
  internal::BoardEvent first;
  first.set_wall_time(seconds_of(job.create_time()));
  first.set_file_version("brain.Event:2");
  write(first);
}

void EventFile::add(const v1::Event& event) const {
  internal::BoardEvent record;
  record.set_wall_time(seconds_of(event.create_time()));
  const Figures figures = figures_of(event);
  record.set_step(figures.step);
  for (const auto& [name, value] : figures.values) {
    auto& scalar = *record.mutable_summary()->add_scalars();
    scalar.set_tag(tag_of(event, name));
    scalar.set_value(static_cast<float>(value));
  }
  if (event.has_resumed()) {
    record.set_step(event.resumed().step() == 0 ? 0 : event.resumed().step() + 1);
    record.mutable_restart()->set_status(1);
  }
  if (record.has_summary() || record.has_restart()) write(record);
}

void EventFile::write(const internal::BoardEvent& record) const {
  const std::string bytes = record.SerializeAsString();
  const std::uint64_t size = bytes.size();
  const std::string length(bytes_of(std::span(&size, 1)));
  file_.append(length + checksum(length) + bytes + checksum(bytes));
}

}  // namespace hone::client
