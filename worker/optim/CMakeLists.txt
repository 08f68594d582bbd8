file(GLOB rules CONFIGURE_DEPENDS rules/*.cpp)
add_library(hone_optim STATIC optimizer.cpp rule.cpp updater.cpp ${rules})
target_link_libraries(hone_optim PUBLIC hone_models)
target_precompile_headers(hone_optim REUSE_FROM hone_ops)
