add_library(hone_models STATIC decoder.cpp gpt2.cpp layers.cpp llama.cpp parameters.cpp tensor_io.cpp)
target_link_libraries(hone_models PUBLIC hone_ops)
target_precompile_headers(hone_models REUSE_FROM hone_ops)
