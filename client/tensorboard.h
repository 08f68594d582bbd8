#pragma once

#include "common/base/files.h"
#include "hone/internal/tensorboard.pb.h"
#include "hone/v1/job.pb.h"

namespace hone::client {

// A job's figures as an event file for TensorBoard, under the tags that Trainer gives them.
// TensorBoard can follow it while it grows.
class EventFile {
 public:
  // One job has one file, which this starts anew.
  EventFile(const fs::path& folder, const v1::Job& job);

  // Passes over the events that hold no figure.
  void add(const v1::Event& event) const;

 private:
  void write(const internal::BoardEvent& record) const;

  File file_;
};

}  // namespace hone::client
