# Programs link a device themselves: hone_device, or the stand-in.
file(GLOB sources RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS *.cpp)
add_library(hone_ops STATIC ${sources})
target_link_libraries(hone_ops PUBLIC hone_host_kernels hone_arch Torch::Torch)

hone_uses_torch(hone_ops)
