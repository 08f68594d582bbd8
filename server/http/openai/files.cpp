#include "server/http/job_keys.h"
#include "server/http/openai/listing.h"
#include "server/http/openai/result_file.h"
#include "server/http/openai/routes.h"

namespace hone::server::http {
namespace {

constexpr const char* kUploadPrefix = "upload_";
constexpr const char* kPartPrefix = "part_";

Json file_object(const FileRecord& file) {
  return {{"id", kFilePrefix + std::to_string(file.id())},
          {"object", "file"},
          {"bytes", file.content().size_bytes()},
          {"created_at", file.create_time()},
          {"expires_at", file.expire_time() > 0 ? Json(file.expire_time()) : Json()},
          {"filename", file.content().path()},
          {"purpose", file.purpose()},
          {"status", "processed"}};
}

Json upload_object(const UserFiles& files, const FileRecord& upload) {
  const bool is_complete = upload.file_id() != 0;
  return {
      {"id", kUploadPrefix + std::to_string(upload.id())},
      {"object", "upload"},
      {"bytes", upload.content().size_bytes()},
      {"created_at", upload.create_time()},
      {"expires_at", upload.expire_time()},
      {"filename", upload.content().path()},
      {"purpose", upload.purpose()},
      {"status", is_complete             ? "completed"
                 : upload.is_cancelled() ? "cancelled"
                                         : "pending"},
      {"file", is_complete ? file_object(files.get(FileRecord::FILE, upload.file_id())) : Json()}};
}

std::string read_purpose(Parameters& given) {
  std::string purpose = given.required_text("purpose");
  if (purpose != "fine-tune" && purpose != "user_data")
    given.refuse("purpose", "must be fine-tune or user_data, as Hone only tunes models");
  return purpose;
}

std::int64_t read_lifetime(Parameters& given, const std::string& anchor,
                           const std::string& seconds) {
  given.refuse_unless(anchor, {"created_at"}, "a file's time counts from created_at");
  const std::int64_t lifetime = given.integer(seconds, 1, INT32_MAX).value_or(0);
  given.refuse_unread();
  return lifetime;
}

// The job whose result file the request names, if it names one.
std::optional<v1::Job> job_of_result(const Request& request) {
  if (!request.head.id.starts_with(kResultPrefix)) return std::nullopt;
  return JobQueue(request.call().server, request.call().caller)
      .get(number_in(request.head.id, kResultPrefix));
}

std::string result_text(const Request& request, const v1::Job& job) {
  return metrics_as_csv(JobQueue(request.call().server, request.call().caller), job_id(job.name()));
}

FileRecord named_file(const Request& request) {
  return UserFiles(request.call()).get(FileRecord::FILE, number_in(request.head.id, kFilePrefix));
}

Response create_file(Request& request) {
  Parameters form = Parameters::of_text(request.fields);
  FileRecord described;
  described.mutable_content()->set_path(request.file_name);
  described.set_purpose(read_purpose(form));
  described.set_file_seconds(
      read_lifetime(form, "expires_after[anchor]", "expires_after[seconds]"));
  return file_object(UserFiles(request.call()).add_file(described, *request.file));
}

Response list_user_files(Request& request) {
  Parameters query = Parameters::of_text(request.head.query);
  const std::string order = query.text("order").value_or("desc");
  if (order != "asc" && order != "desc") query.refuse("order", "must be asc or desc");
  const std::string purpose = query.text("purpose").value_or("");
  if (purpose == "fine-tune-results")
    query.refuse("purpose", "cannot list result files; each job names its own in result_files");
  const Listing listing(query, kFilePrefix, 10'000, 10'000);
  return listing.fill(UserFiles(request.call())
                          .list({{}, purpose, order == "asc", listing.after(), listing.to_fetch()}),
                      file_object);
}

Response retrieve_file(Request& request) {
  const std::optional<v1::Job> job = job_of_result(request);
  if (!job) return file_object(named_file(request));
  FileRecord result;
  result.mutable_content()->set_path("step_metrics.csv");
  result.mutable_content()->set_size_bytes(std::ssize(result_text(request, *job)));
  result.set_purpose("fine-tune-results");
  result.set_create_time(job->end_time().seconds());
  Json object = file_object(result);
  object["id"] = request.head.id;
  return object;
}

Response read_content(Request& request) {
  if (const auto job = job_of_result(request)) return {"text/csv", result_text(request, *job)};
  const FileRecord file = named_file(request);
  return {"application/octet-stream", UserFiles(request.call()).read(file),
          file.content().size_bytes()};
}

Response delete_file(Request& request) {
  if (job_of_result(request)) refuse("a result file goes only with its job");
  UserFiles(request.call()).remove(number_in(request.head.id, kFilePrefix));
  return Json{{"id", request.head.id}, {"object", "file"}, {"deleted", true}};
}

Response create_upload(Request& request) {
  Parameters body(request.json());
  FileRecord described;
  described.mutable_content()->set_path(body.required_text("filename"));
  const auto size = body.integer("bytes", 1, std::int64_t{1} << 50);
  if (!size) body.refuse("bytes", "is missing");
  described.mutable_content()->set_size_bytes(*size);
  described.set_purpose(read_purpose(body));
  // The ending of the name tells the format.
  body.text("mime_type");
  Parameters lifetime = body.object("expires_after");
  described.set_file_seconds(read_lifetime(lifetime, "anchor", "seconds"));
  body.refuse_unread();
  const UserFiles files(request.call());
  return upload_object(files, files.begin_upload(described));
}

Response add_upload_part(Request& request) {
  Parameters::of_text(request.fields).refuse_unread();
  const FileRecord piece =
      UserFiles(request.call()).add_part(number_in(request.head.id, kUploadPrefix), *request.file);
  return Json{{"id", kPartPrefix + std::to_string(piece.id())},
              {"object", "upload.part"},
              {"created_at", piece.create_time()},
              {"upload_id", request.head.id}};
}

Response complete_upload(Request& request) {
  Parameters body(request.json());
  std::vector<std::int64_t> parts;
  for (const Json& id : body.list("part_ids")) {
    if (!id.is_string()) body.refuse("part_ids", "must be a list of ids");
    parts.push_back(number_in(id, kPartPrefix));
  }
  const std::string md5 = body.text("md5").value_or("");
  body.refuse_unread();
  const UserFiles files(request.call());
  return upload_object(
      files, files.complete_upload(number_in(request.head.id, kUploadPrefix), parts, md5));
}

Response cancel_upload(Request& request) {
  const UserFiles files(request.call());
  return upload_object(files, files.cancel_upload(number_in(request.head.id, kUploadPrefix)));
}

}  // namespace

std::vector<Route> file_routes() {
  return {{"POST", "/v1/files", "WriteFile", create_file, "file"},
          {"GET", "/v1/files", "GetFile", list_user_files},
          {"GET", "/v1/files/{}", "GetFile", retrieve_file},
          {"GET", "/v1/files/{}/content", "ReadFile", read_content},
          {"DELETE", "/v1/files/{}", "DeleteFile", delete_file},
          {"POST", "/v1/uploads", "WriteFile", create_upload},
          {"POST", "/v1/uploads/{}/parts", "WriteFile", add_upload_part, "data"},
          {"POST", "/v1/uploads/{}/complete", "WriteFile", complete_upload},
          {"POST", "/v1/uploads/{}/cancel", "DeleteFile", cancel_upload}};
}

}  // namespace hone::server::http
