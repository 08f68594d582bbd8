#include "client/tensorboard.h"

#include <bit>
#include <map>

#include "client/client.h"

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

std::map<std::string, double> scalars_of(const v1::Event& event) {
  if (const auto& metrics = event.metrics(); event.has_metrics()) {
    std::map<std::string, double> scalars = {
        {"train/loss", metrics.loss()},
        {"train/grad_norm", metrics.grad_norm()},
        {"train/learning_rate", metrics.learning_rate()},
        {"train/epoch", metrics.epoch()},
        {"train/tokens_per_second", metrics.tokens_per_second()}};
    if (metrics.has_aux_loss()) scalars["train/aux_loss"] = metrics.aux_loss();
    for (const auto& [name, value] : metrics.metrics()) scalars["train/" + name] = value;
    return scalars;
  }
  std::map<std::string, double> scalars;
  for (const auto& [name, value] : event.evaluation().metrics()) {
    const std::size_t split = name.find('_');
    scalars[name.substr(0, split) + "/" + name.substr(split + 1)] = value;
  }
  return scalars;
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
  record.set_step(event.has_metrics() ? event.metrics().step() : event.evaluation().step());
  for (const auto& [tag, value] : scalars_of(event)) {
    auto& scalar = *record.mutable_summary()->add_scalars();
    scalar.set_tag(tag);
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
