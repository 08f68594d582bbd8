#include "client/push.h"

#include <spdlog/spdlog.h>

#include <regex>

#include "common/formats/model_folder.h"

namespace hone::client {
namespace {

// A path on this machine, or a `job:ID`, means nothing elsewhere.
Json with_public_base(const fs::path& folder, const std::string& own_id) {
  static const std::regex kCached(R"(.*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})/?)");
  Json config = read_json(folder / "adapter_config.json");
  const auto base =
      Fields(config, "adapter_config.json").get<std::string>("base_model_name_or_path", "");
  const auto name = [&](const std::string& id, const Json& revision) {
    config.update({{"base_model_name_or_path", id}, {"revision", revision}});
  };
  if (std::smatch parts; has_model(folder)) {
    name(own_id, nullptr);
  } else if (std::regex_match(base, parts, kCached)) {
    name(parts.format("$1/$2"), parts.str(3));
  } else if (!is_repository_id(base)) {
    spdlog::warn(
        "warning: the adapter's base, {}, is not on the Hub, so its users must bring their own; "
        "`hone export --format merged` makes a whole model",
        base);
    name("./" + fs::path(base).filename().string(), nullptr);
  }
  return config;
}

}  // namespace

hub::Destination find_destination(const v1::JobSpec& spec, const std::stop_token& stop) {
  hub::Settings settings = hub::Settings::from_environment();
  if (spec.has_hub_token() && spec.hub_token() != "true" && spec.hub_token() != "false")
    settings.token = spec.hub_token();
  settings.inform = [](const std::string& text) { spdlog::info("{}", text); };
  settings.warn = [](const std::string& text) { spdlog::warn("warning: {}", text); };
  const std::string id = spec.has_hub_model_id() ? spec.hub_model_id()
                                                 : (expand_home(spec.output_dir()) / "")
                                                       .lexically_normal()
                                                       .parent_path()
                                                       .filename()
                                                       .string();
  return {settings, id, spec.hub_revision(), spec.hub_private_repo(), stop};
}

bool holds_weights(const std::string& path) {
  return (is_file_of_base(path) && path != "config.json") || is_weight_file(path, kAdapterStem) ||
         (path.ends_with(".gguf") && path.find('/') == std::string::npos);
}

bool is_published(const std::string& path) {
  static const std::regex kBeside(kPublishedBeside);
  return is_description_file(path) || holds_weights(path) || std::regex_match(path, kBeside);
}

std::string push_folder(const fs::path& folder, const hub::Destination& destination) {
  std::map<std::string, fs::path> files;
  for (const std::string& path : list_files(folder)) {
    if (is_published(path)) files[path] = folder / path;
  }
  const TemporaryFolder scratch;
  if (has_adapter(folder))
    write_json(files["adapter_config.json"] = scratch.path() / "config",
               with_public_base(folder, destination.id()));
  const bool replaces_model = has_adapter(folder) || has_model(folder);
  return destination.commit(files, "Upload with Hone", [&](const std::string& path) {
    return replaces_model && is_part_of_a_result(path);
  });
}

}  // namespace hone::client
