add_library(hone_adapters STATIC blueprint.cpp lora.cpp)
target_link_libraries(hone_adapters PUBLIC hone_models)
target_precompile_headers(hone_adapters REUSE_FROM hone_ops)
