add_library(hone_optim STATIC adamw.cpp updater.cpp)
target_link_libraries(hone_optim PUBLIC hone_models)
target_precompile_headers(hone_optim REUSE_FROM hone_ops)
