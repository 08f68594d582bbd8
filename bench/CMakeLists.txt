add_executable(server-bench server_bench.cpp)
target_link_libraries(server-bench PRIVATE hone_client)
target_precompile_headers(server-bench REUSE_FROM hone_rpc)

if(HONE_TRAINER)
  add_executable(kernel-bench kernel_bench.cpp)
  target_link_libraries(kernel-bench PRIVATE hone_ops hone_kernels)
  target_precompile_headers(kernel-bench REUSE_FROM hone_ops)
endif()
