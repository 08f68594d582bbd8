#include "client/local_images.h"

#include <absl/strings/ascii.h>

#include <ranges>

#include "common/base/hash.h"
#include "common/base/zip.h"
#include "common/formats/data_format.h"
#include "common/spec/resolve.h"
#include "data/files/row_file.h"
#include "data/images/decode.h"
#include "data/rows/image_references.h"

namespace hone::client {
namespace {

// So a row from elsewhere cannot have any other file of this machine sent.
bool is_image_file(const fs::path& path) {
  if (std::error_code not_there; !fs::is_regular_file(path, not_there)) return false;
  return data::is_image(File::for_reading(path).read(0, data::kImageSignatureBytes));
}

void passing_over_faults(const std::function<void()>& read) try {
  read();
} catch (const Error& error) {
  if (error.code() != Code::kInvalidArgument) throw;
}

struct Collector {
  const v1::JobSpec& spec;
  data::Reading reading;
  data::RowForm form{spec, reading, /*reads_images=*/true};
  std::optional<fs::path> folder =
      spec.has_image_folder() ? std::optional(expand_home(spec.image_folder())) : std::nullopt;
  // For each path that a row gives: what it means for each file of rows.
  std::map<std::string, std::map<fs::path, fs::path>> meanings;

  void add(data::Row row, const fs::path& file) {
    for (const data::ImageReference& image : data::take_images(row)) {
      if (image.path.empty()) continue;
      meanings[image.path][file] =
          (folder.value_or(file.parent_path()) / image.path).lexically_normal();
    }
  }

  void add_file(const fs::path& path) {
    const data::RowFile file(path, path.filename(), spec, form);
    // Most files name no image, and their rows need not be parsed.
    const auto kind = format_of(path).kind;
    const bool names_its_fields = kind != DataFormat::Kind::kCsv &&
                                  kind != DataFormat::Kind::kTsv && !spec.has_rename_columns();
    file.read([&](std::int64_t number, std::string_view record) {
      if (names_its_fields &&
          absl::AsciiStrToLower(std::string(record)).find("image") == std::string::npos)
        return true;
      passing_over_faults([&] {
        if (auto row = file.row(number, record)) add(*std::move(row), path);
      });
      return true;
    });
  }

  void add_prompt(const std::string& text, const fs::path& file) {
    const Json typed = parse_object(text, "");
    add(form.read_one(typed.get_ref<const data::TypedRow&>()), file);
  }

  void add_whole_folder() {
    for (const std::string& name : list_files(*folder)) meanings[name][*folder] = *folder / name;
  }

  // By their names in the archive. Where files of rows mean different things by one path, each
  // file's hash goes before it.
  std::map<std::string, fs::path> images() const {
    std::map<fs::path, std::string> hashes;
    std::map<std::string, fs::path> found;
    for (const auto& [name, by_file] : meanings) {
      const bool is_clear = std::ranges::count(std::views::values(by_file),
                                               by_file.begin()->second) == std::ssize(by_file);
      for (const auto& [file, path] : by_file) {
        if (!is_clear && !hashes.contains(file)) hashes[file] = sha256_of_file(file);
        const fs::path& taken =
            found.emplace(is_clear ? name : hashes[file] + "/" + name, path).first->second;
        if (taken != path)
          refuse("two files have the very same rows, but one means {} and the other {}",
                 taken.string(), path.string());
      }
    }
    std::erase_if(found, [](const auto& entry) { return !is_image_file(entry.second); });
    return found;
  }
};

}  // namespace

std::optional<LocalInput> pack_local_images(const v1::Job& job,
                                            const std::vector<LocalInput>& inputs,
                                            const fs::path& prompts_file) {
  const bool reads_prompts = job.kind() == v1::Job::GENERATE || spec::reads_prompts(job.spec());
  Collector collector{job.spec(), reads_prompts ? data::Reading::kPrompt : data::Reading::kExample};
  if (collector.folder && !fs::is_directory(*collector.folder))
    refuse("{}: {} is not a folder", spec::kImagesKey, job.spec().image_folder());
  bool rows_are_elsewhere = false;
  for (const spec::Source& source : spec::data_sources(job.spec())) {
    bool is_here = false;
    for (const LocalInput& input : inputs) {
      if (!input.path.starts_with(source.key + "/")) continue;
      is_here = true;
      if (source.is_files || input.source.filename() != kDatasetCard)
        passing_over_faults([&] { collector.add_file(input.source); });
    }
    rows_are_elsewhere |= !is_here;
  }
  for (const std::string& row : job.generation().rows())
    passing_over_faults([&] { collector.add_prompt(row, prompts_file); });
  if (rows_are_elsewhere && collector.folder) collector.add_whole_folder();
  const std::map<std::string, fs::path> images = collector.images();
  if (images.empty()) return std::nullopt;

  const auto holder = std::make_shared<TemporaryFolder>();
  const fs::path path = fs::path(spec::kImagesKey) / "images.zip";
  make_folder(holder->path() / spec::kImagesKey);
  write_zip(holder->path() / path, images);
  return LocalInput{holder->path() / path, path, holder};
}

}  // namespace hone::client
