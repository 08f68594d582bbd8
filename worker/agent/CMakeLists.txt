add_executable(hone-worker
  assignment.cpp cache.cpp chat_relay.cpp child.cpp claim_loop.cpp idle_trainer.cpp lease_keeper.cpp main.cpp
  proven_devices.cpp staging.cpp)
target_link_libraries(hone-worker PRIVATE hone_rpc hone_staging)
target_precompile_headers(hone-worker REUSE_FROM hone_rpc)
hone_unity(hone-worker)
hone_light_optimisation(hone-worker)
