get_target_property(kernel_sources hone_kernels HONE_KERNEL_SOURCES)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
add_library(emulated_kernels STATIC emulation.cpp ${kernel_sources})
target_include_directories(emulated_kernels SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(emulated_kernels PRIVATE -O2 -fno-strict-aliasing -U_FORTIFY_SOURCE -Wno-unknown-pragmas
                       -include "${CMAKE_CURRENT_SOURCE_DIR}/emulation.h")

# Objects, since LibTorch finds the device by their static initialisers alone.
add_library(standin_device OBJECT
  attention.cpp collectives.cpp launch.cpp machine.cpp memory.cpp operators.cpp products.cpp streams.cpp
  tensors.cpp)
target_link_libraries(standin_device PUBLIC emulated_kernels hone_ops)
hone_uses_torch(standin_device)
set_source_files_properties(collectives.cpp PROPERTIES COMPILE_DEFINITIONS USE_C10D_GLOO)

add_executable(hone-trainer-standin)
target_link_libraries(hone-trainer-standin PRIVATE hone_trainer_main standin_device)
