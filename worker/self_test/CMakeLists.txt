file(GLOB sources RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS *.cpp)
add_library(hone_self_test STATIC ${sources})
target_link_libraries(hone_self_test PUBLIC hone_ops)
hone_uses_torch(hone_self_test)
