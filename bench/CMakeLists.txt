add_executable(server-bench server_bench.cpp)
target_link_libraries(server-bench PRIVATE hone_client)
target_precompile_headers(server-bench REUSE_FROM hone_rpc)
