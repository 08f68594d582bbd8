# The imported target Torch::Torch. LibTorch's own CMake package is not used: it demands a system
# CUDA Toolkit even to run on a CPU.

if(NOT EXISTS "${HONE_TORCH_DIR}/lib/libtorch_cpu.so")
  message(FATAL_ERROR "HONE_TORCH_DIR ('${HONE_TORCH_DIR}') has no lib/libtorch_cpu.so. "
                      "Run scripts/setup, or point it at a LibTorch.")
endif()

# LibTorch ships its own fmt and protobuf headers. -idirafter searches them after the system's.
add_library(Torch::Torch INTERFACE IMPORTED)
target_compile_options(Torch::Torch INTERFACE "-idirafter${HONE_TORCH_DIR}/include"
                       "-idirafter${HONE_TORCH_DIR}/include/torch/csrc/api/include")
target_link_libraries(Torch::Torch INTERFACE "${HONE_TORCH_DIR}/lib/libtorch_cpu.so"
                      "${HONE_TORCH_DIR}/lib/libc10.so")

# What a program links to reach real devices. The stand-in device takes its place.
add_library(hone_device INTERFACE)
target_link_libraries(hone_device INTERFACE hone_kernels)

# A device's library registers its operators when it is loaded, even if no symbol of it is named.
foreach(device cuda xpu)
  set(library "${HONE_TORCH_DIR}/lib/libtorch_${device}.so")
  if(EXISTS "${library}" AND (HONE_CUDA OR NOT device STREQUAL "cuda"))
    target_link_options(hone_device INTERFACE
                        "LINKER:--push-state,--no-as-needed,${library},--pop-state")
  endif()
endforeach()

# cuDNN's attention and some of ATen's operators are compiled as they run, by NVRTC, which opens this
# library by its name alone. In the wheels it lies on no search path, so it must be loaded already.
file(GLOB builtins RELATIVE "${HONE_TORCH_DIR}" "${HONE_TORCH_DIR}/../nvidia/cu*/lib/libnvrtc-builtins.so.*")
set(HONE_TORCH_LIBRARY_DIRS lib)
if(HONE_CUDA AND builtins)
  cmake_path(GET builtins PARENT_PATH folder)
  list(APPEND HONE_TORCH_LIBRARY_DIRS "${folder}")
  target_link_options(hone_device INTERFACE "LINKER:-rpath,${HONE_TORCH_DIR}/${folder}"
                      "LINKER:--push-state,--no-as-needed,${HONE_TORCH_DIR}/${builtins},--pop-state")
endif()
