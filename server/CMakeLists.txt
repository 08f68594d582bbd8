add_library(hone_queue STATIC
  ancestors.cpp blob_access.cpp dispatcher.cpp fleet.cpp job_change.cpp job_queue.cpp notifier.cpp
  placement.cpp preemption.cpp scorers.cpp secret_key.cpp server_state.cpp submission.cpp sweeper.cpp tokens.cpp
  admin/audit.cpp admin/backup.cpp admin/certificate.cpp admin/first_credentials.cpp
  storage/blob_references.cpp storage/blob_store.cpp storage/database.cpp storage/job_table.cpp
  storage/schema.cpp storage/store.cpp)
target_link_libraries(hone_queue PUBLIC hone_rpc PRIVATE OpenSSL::Crypto SQLite::SQLite3)
target_precompile_headers(hone_queue REUSE_FROM hone_rpc)
hone_unity(hone_queue)

add_executable(hone-server
  main.cpp serve.cpp api/access_service.cpp api/authorizer.cpp api/blob_service.cpp api/gauges.cpp
  api/job_service.cpp api/metrics.cpp api/worker_service.cpp)
target_link_libraries(hone-server PRIVATE hone_queue PkgConfig::prometheus "${HONE_GRPC_REFLECTION}")
target_precompile_headers(hone-server REUSE_FROM hone_rpc)
hone_unity(hone-server)

hone_light_optimisation(hone_queue hone-server)
