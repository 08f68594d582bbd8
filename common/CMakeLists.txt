add_library(hone_common STATIC
  base/cache_entries.cpp base/channel.cpp base/error.cpp base/files.cpp base/hash.cpp
  base/hash_cache.cpp base/health_file.cpp base/jobs.cpp base/json.cpp base/listener.cpp
  base/log.cpp base/machine.cpp base/nvml.cpp base/pattern.cpp base/process.cpp base/program.cpp
  base/proto_json.cpp base/socket_owner.cpp base/stop.cpp base/text.cpp base/zip.cpp
  formats/checkpoint_folder.cpp formats/data_format.cpp formats/model_folder.cpp formats/pickle.cpp
  formats/safetensors.cpp formats/tensor_files.cpp formats/torch_file.cpp
  spec/adapters.cpp spec/data_parts.cpp spec/foreign_keys.cpp spec/images.cpp spec/job_reference.cpp spec/keys.cpp
  spec/methods.cpp spec/optimizers.cpp spec/parse.cpp
  spec/ranks.cpp spec/reference.cpp spec/resolve.cpp spec/rollouts.cpp spec/schedule.cpp spec/sources.cpp
  spec/uses.cpp
  tasks/devices.cpp tasks/self_test.cpp tasks/task.cpp)
target_link_libraries(hone_common
  PUBLIC hone_messages absl::strings "$<BUILD_INTERFACE:CLI11::CLI11>"
         nlohmann_json::nlohmann_json spdlog::spdlog
  PRIVATE OpenSSL::Crypto PkgConfig::minizip PkgConfig::pcre2 PkgConfig::yaml ${CMAKE_DL_LIBS})
set_source_files_properties(base/nvml.cpp PROPERTIES COMPILE_OPTIONS "-isystem${HONE_NVML_INCLUDE_DIR}")
hone_unity(hone_common)

# Libraries' headers take most of each file's time, so the targets without LibTorch reuse one of two
# precompiled sets: this one, or hone_rpc's.
set(headers <filesystem> <regex> <thread> <fmt/ranges.h> <google/protobuf/message.h>
            <google/protobuf/map_field_inl.h> <nlohmann/json.hpp> <spdlog/spdlog.h>)
target_precompile_headers(hone_common PRIVATE ${headers})
target_compile_options(hone_common PUBLIC 
                       "$<BUILD_INTERFACE:$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fpch-preprocess>>")

add_library(hone_net STATIC net/http.cpp)
target_link_libraries(hone_net PUBLIC hone_common PRIVATE CURL::libcurl)
target_precompile_headers(hone_net REUSE_FROM hone_common)

add_library(hone_hub STATIC hub/data_files.cpp hub/repository.cpp hub/splits.cpp
  hub/large_file.cpp hub/upload.cpp)
target_link_libraries(hone_hub PUBLIC hone_net PRIVATE PkgConfig::yaml)
target_precompile_headers(hone_hub REUSE_FROM hone_common)
hone_unity(hone_hub)

add_library(hone_rpc STATIC rpc/connection.cpp rpc/credentials.cpp rpc/signed_urls.cpp rpc/transfer.cpp)
target_link_libraries(hone_rpc PUBLIC hone_net hone_services PRIVATE absl::synchronization)
target_precompile_headers(hone_rpc PRIVATE ${headers} <grpcpp/grpcpp.h>)
hone_unity(hone_rpc)
hone_light_optimisation(hone_rpc)

hone_embed(report/chart.css)
add_library(hone_report STATIC report/chart.cpp report/curves.cpp report/events.cpp chart.css.inc)
target_include_directories(hone_report PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(hone_report PUBLIC hone_common)
target_precompile_headers(hone_report REUSE_FROM hone_common)
hone_unity(hone_report)
