file(GLOB rules RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS rules/*.cpp)
add_library(hone_optim STATIC optimizer.cpp rule.cpp updater.cpp ${rules})
target_link_libraries(hone_optim PUBLIC hone_model)
hone_uses_torch(hone_optim)
