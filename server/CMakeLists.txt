add_library(hone_queue STATIC
  blob_store.cpp database.cpp job_change.cpp job_queue.cpp job_store.cpp notifier.cpp placement.cpp
  submission.cpp)
target_link_libraries(hone_queue PUBLIC hone_rpc PRIVATE SQLite::SQLite3)

add_executable(hone-server blob_service.cpp job_service.cpp main.cpp metrics.cpp worker_service.cpp)
target_link_libraries(hone-server PRIVATE hone_queue PkgConfig::prometheus "${HONE_GRPC_REFLECTION}")
