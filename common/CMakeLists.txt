add_library(hone_common STATIC
  channel.cpp error.cpp files.cpp hash.cpp jobs.cpp json.cpp model_folder.cpp process.cpp
  program.cpp safetensors.cpp stop.cpp task.cpp text.cpp
  spec/foreign_keys.cpp spec/keys.cpp spec/parse.cpp spec/reference.cpp spec/resolve.cpp
  spec/schedule.cpp)
target_link_libraries(hone_common
  PUBLIC hone_messages absl::strings CLI11::CLI11 nlohmann_json::nlohmann_json spdlog::spdlog
  PRIVATE OpenSSL::Crypto PkgConfig::yaml)

add_library(hone_hub STATIC hub/http.cpp hub/repository.cpp)
target_link_libraries(hone_hub PUBLIC hone_common PRIVATE CURL::libcurl)

add_library(hone_rpc STATIC rpc/connection.cpp rpc/transfer.cpp)
target_link_libraries(hone_rpc PUBLIC hone_common hone_services)
