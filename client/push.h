// Puts a result on the Hub, from this machine and with its user's token.
#pragma once

#include <string>

#include "common/hub/upload.h"
#include "hone/v1/job_spec.pb.h"

namespace hone::client {

// Where the spec's keys say. Best found before training, as it refuses a token that will not do.
hub::Destination find_destination(const v1::JobSpec& spec, const std::stop_token& stop);

// Uploads the folder's model, card and metrics, and none of its rows, answers or checkpoints.
// Returns the model's URL.
std::string push_folder(const fs::path& folder, const hub::Destination& destination);

// What is uploaded beside the files that describe a model and hold its weights.
inline constexpr const char* kPublishedBeside =
    R"(README\.md|Modelfile|(train|eval|predict)_results\.json)";
// By its path within a folder.
bool is_published(const std::string& path);
bool holds_weights(const std::string& path);

}  // namespace hone::client
