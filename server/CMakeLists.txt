add_library(hone_storage STATIC
  base/placement.cpp base/secret_key.cpp base/turns.cpp
  sql/database.cpp sql/postgres.cpp sql/sqlite.cpp bus/bus.cpp bus/postgres_bus.cpp
  store/blob_references.cpp store/chat_table.cpp store/checks.cpp store/common_schema.cpp store/copy.cpp
  store/file_table.cpp store/fleet_table.cpp store/job_line.cpp store/job_table.cpp store/object_table.cpp
  store/postgres_schema.cpp store/postgres_store.cpp store/scorer_table.cpp store/sqlite_schema.cpp
  store/sqlite_store.cpp store/user_table.cpp
  blobs/blobs.cpp blobs/bucket.cpp blobs/bucket_blobs.cpp blobs/bucket_upload.cpp blobs/folder_blobs.cpp
  blobs/s3_signer.cpp)
target_link_libraries(hone_storage
  PUBLIC hone_rpc PRIVATE OpenSSL::Crypto PkgConfig::postgres PkgConfig::xml SQLite::SQLite3)
target_precompile_headers(hone_storage REUSE_FROM hone_rpc)
hone_unity(hone_storage)

add_library(hone_queue STATIC
  admin/audit.cpp admin/backup.cpp admin/certificate.cpp admin/copy_blobs.cpp admin/first_credentials.cpp
  admin/migrate.cpp
  service/access_api.cpp service/ancestors.cpp service/authorizer.cpp service/blob_access.cpp
  service/blob_api.cpp service/chat_exchanges.cpp service/chat_sessions.cpp service/dispatcher.cpp
  service/engines.cpp service/fleet.cpp service/job_api.cpp service/job_change.cpp service/job_queue.cpp
  service/preemption.cpp service/roster.cpp service/scorers.cpp service/server_state.cpp
  service/submission.cpp service/sweeper.cpp service/tokens.cpp service/user_files.cpp service/users.cpp
  service/worker_api.cpp)
target_link_libraries(hone_queue PUBLIC hone_storage PRIVATE OpenSSL::Crypto)
target_precompile_headers(hone_queue REUSE_FROM hone_rpc)
hone_unity(hone_queue)

set(web "${PROJECT_SOURCE_DIR}/web")
file(GLOB_RECURSE page_sources CONFIGURE_DEPENDS "${web}/src/*")
add_custom_command(
  OUTPUT main.js main.css
  COMMAND "${HONE_ESBUILD}" "${web}/src/main.ts" "${web}/src/styles/main.css" --bundle --minify
          --target=es2022 --entry-names=[name] --outdir=. --log-level=warning
  DEPENDS ${page_sources}
  VERBATIM)
foreach(file "${web}/src/index.html" "${web}/src/icon.svg" "${CMAKE_CURRENT_BINARY_DIR}/main.js"
             "${CMAKE_CURRENT_BINARY_DIR}/main.css")
  hone_embed("${file}")
endforeach()

add_executable(hone-server
  chores.cpp main.cpp serve.cpp grpc/services.cpp monitoring/gauges.cpp monitoring/metrics.cpp
  http/browser_guard.cpp http/deadlines.cpp http/exchange.cpp http/http_server.cpp http/job_keys.cpp
  http/parameters.cpp http/route.cpp
  http/openai/chat.cpp http/openai/chat_request.cpp http/openai/files.cpp http/openai/fine_tuning.cpp
  http/openai/hyperparameters.cpp http/openai/models.cpp http/openai/result_file.cpp
  http/page/assets.cpp http/page/charts.cpp http/page/downloads.cpp http/page/page_api.cpp
  http/page/tar.cpp icon.svg.inc index.html.inc main.css.inc main.js.inc)
target_include_directories(hone-server PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(hone-server
  PRIVATE hone_queue hone_report PkgConfig::http PkgConfig::prometheus "${HONE_GRPC_REFLECTION}")
target_precompile_headers(hone-server REUSE_FROM hone_rpc)
hone_unity(hone-server APART http/page/assets.cpp)

hone_light_optimisation(hone_storage hone_queue hone-server)
