add_library(hone_shapes STATIC flops.cpp memory.cpp model_config.cpp rope.cpp)
target_link_libraries(hone_shapes PUBLIC hone_common)
target_precompile_headers(hone_shapes REUSE_FROM hone_common)
